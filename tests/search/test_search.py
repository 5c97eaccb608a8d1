"""The search, on real Ray that stays on loopback."""

import contextlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from engine import files
from engine.checkpoint import folder, store
from engine.config import flags
from engine.distributed import free_port, usable_cores
from engine.errors import UserError
from engine.search import definition, space, trial
from recipes import lora_rerank, tune_search

import psutil
import pytest
import rig
import tiny

SEARCH = rig.ROOT / "recipes/tune_search.py"
TWO_NODES = """
import sys
from engine.search import cluster
with cluster.private():
    from ray.cluster_utils import Cluster
    nodes = Cluster()
    for _ in range(2):
        nodes.add_node(num_cpus=1, object_store_memory=1 << 27, include_dashboard=False)
print("address", nodes.address, flush=True)
import time; time.sleep(600)
"""
# Real Ray and the recipe's own rounds, with trials that cost nothing. It ends with its cluster still up.
CHEAP_TRIALS = """
import json, sys, time
from pathlib import Path
import ray  # before the search does, as a user's recipe might
from engine.search import cluster, space
from recipes import tune_search

def trainable(sampled):
    ray.tune.report({"metric": "score", "score": sampled["lr"], "step": 1, "evaluation": 1})

searched = {"lr": ("uniform", [0.0, 1.0]), "hot_modules": ("choice", [("a",), ("b",)])}
found = {}
with cluster.connected(None) as tune:
    def search(kind, totals):
        cfg = tune_search.Config(search=kind, out=kind)
        results = tune_search.search(cfg, tune, trainable, space.for_ray(searched, False, tune), totals)
        return cfg, results, {result.metrics["trial_id"]: result.metrics["score"] for result in results}

    for kind in ("random", "optuna"):
        found[f"{kind} first"] = search(kind, [2])[2]
        cfg, results, found[f"{kind} added"] = search(kind, [2, 3])
    found["again"] = search("optuna", [2, 3, 3])[2]
    searcher = tune_search.tune_config(cfg, tune, results).search_alg
    searcher.set_search_properties("score", "max", space.for_ray(searched, False, tune))
    found["optuna knows"] = [known.value for known in searcher._ot_study.trials]
    for record in Path("random/ray").glob("experiment_state*"):
        record.write_bytes(record.read_bytes()[:100])
    found["after damage"] = search("random", [2, 3])[2]
    found["address"] = ray.get_runtime_context().gcs_address
    print("found", json.dumps(found), flush=True)
    time.sleep(600)
"""


def test_the_space_is_checked_against_the_recipe(tmp_path):
    (file := tmp_path / "space.toml").write_text('lr = { loguniform = [1e-4, 1e-3] }\nloss = ["bce", "softmax"]')
    found = space.read(
        ["lora-rank=int:2:4", "clip=uniform:0:1", "lora_dora=true,false"], str(file), lora_rerank.Config, {}
    )
    assert found == {
        "lr": ("loguniform", [1e-4, 1e-3]),
        "loss": ("choice", ["bce", "softmax"]),
        "lora_rank": ("int", [2, 4]),
        "clip": ("uniform", [0, 1]),
        "lora_dora": ("choice", [True, False]),
    }
    assert space.read(["epochs=int:1:3", "loss=bce,kl", "temperature=1,2"], None, lora_rerank.Config, {})["epochs"] == (
        "int",
        [1, 3],
    )
    (tmp_path / "beside.py").write_text("from recipes.lora_sft import Config")
    (tmp_path / "own.py").write_text("from beside import Config")
    assert space.recipe_config(tmp_path / "own.py").__module__ == "recipes.lora_sft"
    for entry, message in (
        ("lrr=1,2", "did you mean --lr"),
        ("lr=uniform:2:1", "the lower first"),
        ("seed=-1,1", "--seed must be"),
        ("out=a,b", "by the search"),
    ):
        with pytest.raises(UserError, match=message):
            tune_search.main(flags.parse(tune_search.Config, ["--space", entry, "--out", str(tmp_path / "out")]))
    assert not (tmp_path / "out").exists()
    launch = trial.Launch("", "", "", 1, {"epochs": 3, "warmup_steps": 0, "instruction": "--a b"})
    assert launch.argv({"max_steps": 5, "warmup_ratio": 0.5}) == [
        "--warmup-steps=0",
        "--instruction=--a b",
        "--max-steps=5",
    ]


def test_the_first_dev_sets_metrics_have_bare_names():
    manifest = {
        "metrics": {"a/loss": 1.0, "b/loss": 2.0},
        "best": {"metric": "b/loss", "sign": -1},
        "step": 3,
        "settings": {"total_steps": 4},
    }
    assert trial.metrics_of(manifest).items() >= {"loss": 1.0, "a/loss": 1.0, "score": -2.0}.items()


def test_a_trial_imports_no_torch():
    check = "import sys, engine.search.trial; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=rig.ROOT, check=True)


@pytest.fixture
def ours(tmp_path, monkeypatch):
    """Our lora_rerank.py, in a folder of recipes that a test may upgrade."""
    recipe = tmp_path / "recipes/lora_rerank.py"
    recipe.parent.mkdir()
    recipe.write_text("version = 2")
    monkeypatch.setattr(definition, "bundled_recipes", lambda: recipe.parent)
    return recipe


def start(out, recipe, **settings):
    """The rounds of the search that these settings start or resume."""
    launch = trial.Launch(str(recipe), recipe.read_text(), "", 1, {})
    settled = definition.settle(out, {"trials": None, "seed": 0} | settings, launch)
    definition.save(out, settled)
    return settled[definition.ROUNDS]


def test_an_upgrade_of_our_recipe_resumes_and_an_edit_does_not(ours, tmp_path, capsys):
    copy = Path(shutil.copy(ours, tmp_path / "copy.py"))
    edited = tmp_path / "edited.py"
    edited.write_text("version = 2; mine = 1")
    for recipe in (ours, copy, edited):
        start(tmp_path / recipe.stem, recipe)

    ours.write_text("version = 3")
    start(tmp_path / "copy", copy)
    start(tmp_path / "edited", edited)
    assert not capsys.readouterr().out
    shutil.copy(ours, copy)
    for recipe in (ours, copy):
        start(tmp_path / recipe.stem, recipe)
        assert "lora_rerank.py has changed with zeroloop" in capsys.readouterr().out

    copy.write_text("version = 3; mine = 1")
    edited.write_text("version = 3")  # its user's changes are lost
    for recipe in (copy, edited):
        with pytest.raises(UserError, match="another recipe's text"):
            start(tmp_path / recipe.stem, recipe)


def test_our_recipe_edited_within_a_checkout_is_refused(ours, tmp_path):
    git = ["git", "-C", ours.parent, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "recipes"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    start(tmp_path, ours)
    ours.write_text("version = 2; mine = 1")
    with pytest.raises(UserError, match="another recipe's text"):
        start(tmp_path, ours)


@pytest.mark.parametrize("name", ["lora_rerank.py", "lora_sft.py", "prompt_tune.py"])
def test_the_first_releases_recipes_are_known_as_ours(name, ours, tmp_path):
    released = rig.released_recipe("5b01386", name)
    todays = ours.with_name(name)
    todays.write_text("today's")
    (tmp_path / "search.json").write_text(json.dumps({"trials": 5, "recipe's text": files.digest(released)}))
    assert start(tmp_path, todays, trials=5) == [5]
    (tmp_path / "search.json").write_text(json.dumps({"trials": 5, "recipe's text": files.digest(released + "#")}))
    with pytest.raises(UserError, match="another recipe's text"):
        start(tmp_path, todays, trials=5)


def test_of_a_stored_searchs_flags_only_the_trials_may_grow(ours, tmp_path):
    assert start(tmp_path, ours) == [None]
    assert start(tmp_path, ours, trials=6, address="elsewhere") == [None, 6]
    assert start(tmp_path, ours, trials=6) == [None, 6]
    for settings, message in (
        ({"trials": 5}, "with --trials 6"),
        ({}, "with --trials 6"),
        ({"trials": 7, "seed": 1}, "another seed"),
    ):
        with pytest.raises(UserError, match=message):
            start(tmp_path, ours, **settings)
    assert start(tmp_path, ours, trials=8) == [None, 6, 8]
    (tmp_path / "search.json").write_text("{")
    with pytest.raises(UserError, match="is damaged"):
        start(tmp_path, ours)


def assert_stays_on_loopback(process):
    commands = ""
    sockets = []
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):  # an idle worker
            commands += " ".join(member.cmdline())
            sockets += member.net_connections()
    assert "gcs_server" in commands
    assert "dashboard/dashboard.py" not in commands  # the API server
    ends = {end.ip.removeprefix("::ffff:") for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert ends
    assert ends <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_a_private_cluster_its_token_and_added_trials(tmp_path, monkeypatch):
    log = tmp_path / "log"
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with rig.process("python", "-c", CHEAP_TRIALS, log=log, cwd=tmp_path) as search:
        rig.wait_for(lambda: "found {" in log.read_text() or search.poll() is not None, 300)
        said, _, found = log.read_text().partition("found {")
        assert found, said
        found = json.loads("{" + found.splitlines()[0])
        assert_stays_on_loopback(psutil.Process(search.pid))
        assert (tmp_path / ".ray/auth_token").exists()

        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or Ray takes 127.0.0.1 for the outer address
        monkeypatch.setenv("HOME", str(tmp_path / "another user"))
        for token in (None, "a wrong one"):
            if token:
                monkeypatch.setenv("RAY_AUTH_TOKEN", token)
            own_log = tmp_path / f"{token}.log"
            joining = ("--address", found["address"], "--out", tmp_path / "joined")
            with rig.process("python", SEARCH, *joining, log=own_log) as refused:
                assert refused.wait(200) == 2, own_log.read_text()
            assert "this needs the cluster's token" in own_log.read_text()
        search.terminate()  # Ray then ends its processes
        search.wait(60)

    for kind in ("random", "optuna"):
        assert len(found[f"{kind} first"]) == 2
        assert len(set(found[f"{kind} added"].values())) == 3
        assert found[f"{kind} first"].items() < found[f"{kind} added"].items()
    assert found["again"] == found["optuna added"]
    assert sorted(found["optuna knows"]) == sorted(found["again"].values())
    assert said.count("holds no readable record") == 1
    assert sorted(found["after damage"].values()) == sorted(found["random added"].values())


def edited_recipe(place, line):
    """A user's copy, with a flag of its own and one more line after each step."""
    text = (rig.ROOT / "recipes/lora_rerank.py").read_text()
    for anchor, edited in (
        ("    lora_rank: int = 16\n", "    lora_rank: int = 16\n    mine: int = 0\n"),
        (
            "            evaluate_and_save(step.number)\n",
            f"            {line}\n            evaluate_and_save(step.number)\n",
        ),
    ):
        assert anchor in text
        text = text.replace(anchor, edited, 1)
    path = place / "mine.py"
    path.write_text(text)
    return path


def running(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if any(str(marker) in word for word in p.info["cmdline"] or ())]


@pytest.mark.slow
def test_a_killed_search_of_two_rank_trials_resumes_and_its_command_makes_the_winner_again(model, rows, tmp_path):
    out, log, hold = tmp_path / "search", tmp_path / "log", tmp_path / "hold"
    recipe = edited_recipe(
        tmp_path, f"while step.number == 3 and Path({str(hold)!r}).exists(): __import__('time').sleep(0.1)"
    )
    fixed = rig.words(
        {
            "model": model("bert"),
            "train": rows[0],
            "dev": rows[0],
            "batch_size": 4,
            "max_steps": 4,
            "eval_every": 2,
            "dropout": 0.1,
        }
    )
    options = rig.words(
        {"recipe": recipe, "space": ["lr=0.05,1e-9", "lora_rank=3"], "search": "grid", "ranks_per_trial": 2, "out": out}
    )
    options += ["--threads", str(max(1, usable_cores() // 2))]  # so that one trial runs at a time on any machine
    hold.touch()
    with rig.process("python", SEARCH, *options, "--", *fixed, log=log) as search:
        rig.wait_for(lambda: "step 2:" in log.read_text() or search.poll() is not None)
        rig.wait_for(
            lambda: (
                any("checkpoint_000001" in p.read_text() for p in out.glob("ray/experiment_state*"))
                or search.poll() is not None
            )
        )
        time.sleep(0.5)  # Ray is still copying the rest of that snapshot
        # After a SIGKILL, Ray's own two agents take a minute to notice.
        family = set(psutil.Process(search.pid).children(recursive=True)) - set(running("Agent"))
        search.kill()
        rig.wait_for(lambda: not rig.alive(family), 40)
    with rig.process("python", SEARCH, *options, "--", *fixed, log=log) as search:
        rig.wait_for(lambda: len(running(recipe)) == 3 or search.poll() is not None)  # the search, and two ranks
        family = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(signal.SIGINT)
        assert search.wait(60) == 130, log.read_text()
        rig.wait_for(lambda: not rig.alive(family), 40)
    hold.unlink()
    with rig.process("python", SEARCH, *options, "--", *fixed, log=log) as search:
        assert search.wait(240) == 0, log.read_text()
    assert "resuming the search" in log.read_text() and log.read_text().count("step 0:") == 2 and not running(recipe)
    summary, best = json.loads((out / "trials.json").read_text()), store.verify(out / "best")
    assert [(row["lr"], row["steps"]) for row in summary["trials"]] == [(0.05, 4), (1e-9, 2)]  # ASHA stopped the second
    assert (best["settings"]["lr"], best["settings"]["lora_rank"]) == (0.05, 3) and best["step"] > 0
    assert all(len(list(one.glob("checkpoint_*"))) <= 2 for one in out.glob("ray/trial-*"))
    with folder.lock(out, "search.json"):  # a search that has ended may be run again
        assert (out / "best").is_dir()
    program, *argv = shlex.split(summary["command"])
    with rig.process(program, f"--master_port={free_port()}", *argv, log=log) as again:
        assert again.wait(120) == 0
    rig.assert_close(rig.tensors(out / "again/best"), rig.tensors(out / "best"), 0)


@pytest.mark.slow
def test_optuna_on_two_nodes_with_a_trial_that_goes_on_after_a_crash_and_one_that_cannot(model, rows, tmp_path):
    out, log, nodes = tmp_path / "search", tmp_path / "log", tmp_path / "nodes.log"
    # Both crash at step 3. The one that gets there first does so again, and the other only in a fresh run.
    claim = f"open({str(tmp_path / 'order')!r}, 'a').write(f'{{cfg.lr}} ')"
    first = f"open({str(tmp_path / 'order')!r}).read().split()[0] == str(cfg.lr)"
    recipe = edited_recipe(tmp_path, f"{claim}; checkpoints.wait(); assert step.number != 3 or (done and not {first})")
    fixed = rig.words({"model": model("bert"), "train": rows[0], "dev": rows[0], "max_steps": 4, "eval_every": 1})
    with rig.process("python", "-c", TWO_NODES, log=nodes):
        address = rig.wait_for(lambda: nodes.read_text().partition("address 127.0.0.1")[2].strip())
        options = {
            "recipe": recipe,
            "space": "lr=loguniform:1e-3:1e-1",
            "search": "optuna",
            "trials": 2,
            "asha": False,
            "metric": "AP",
        }
        argv = rig.words(options | {"address": f"127.0.0.1{address}", "out": out})
        mistyped = (*argv, "--trials=1", "--retries=0", "--", *fixed, "--columns", "query=nothing")
        with rig.process("python", SEARCH, *mistyped, log=log, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0) as search:
            assert search.wait(240) == 2 and "failed: --columns query=nothing" in log.read_text(), log.read_text()
        with rig.process("python", SEARCH, *argv, "--", *fixed, log=log, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0) as search:
            assert search.wait(240) == 0, log.read_text()
    trials = json.loads((out / "trials.json").read_text())["trials"]
    assert sorted(row["state"] for row in trials) == ["failed", "finished"] and all("dev/AP" in row for row in trials)
    assert "failed: AssertionError" in log.read_text() and log.read_text().count("step 0:") == 2 and not running(recipe)


@pytest.mark.slow
def test_a_finished_search_of_prompts_takes_another_trial(model, tmp_path):
    out = tmp_path / "search"
    log = tmp_path / "log"
    labelled = tiny.write(tmp_path / "rows", tiny.labelled(7))
    (tmp_path / "mine.py").write_text(
        "from engine.log import LowerIsBetter\n"
        "def errors(said, true): return LowerIsBetter(sum(map(str.__ne__, said, true)))"
    )
    options = rig.words({"recipe": rig.ROOT / "recipes/prompt_tune.py", "space": "lr=uniform:0.01:0.1", "out": out})
    fixed = {"model": model("bert"), "train": labelled, "dev": labelled, "metrics": f"{tmp_path}/mine.py:errors"}
    tables = []
    for trials in (1, 2):
        with rig.process("python", SEARCH, *options, "--trials", trials, "--", *rig.words(fixed), log=log) as search:
            assert search.wait(400) == 0, log.read_text()
        tables.append(json.loads((out / "trials.json").read_text())["trials"])
    (first,), (best, other) = tables
    assert first in (best, other)
    assert best["lr"] != other["lr"]
    assert best["dev/errors"] <= other["dev/errors"]
    assert store.verify(out / "best")["settings"]["lr"] == best["lr"]
    assert log.read_text().count("step 0:") == 2
