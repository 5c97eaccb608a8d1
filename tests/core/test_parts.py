"""The sampler, the extractor, and save and load, each in a loop that has nothing else of ours."""

import contextlib
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from engine import batches, checkpoint, distributed, files, optim, state
from engine.checkpoint import store, user_state, writing
from engine.config import Options, flag, flags
from engine.errors import UserError
from engine.launching import rank_variables

import deepspeed
import peft
import pytest
import rig
import tiny
import torch
from torch import nn

README_LOOP = re.findall(r"```python\n(.*?)```", (rig.ROOT / "README.md").read_text(), re.DOTALL)[0]
WATCHED = """
import gc, logging, os, random, sys, warnings
import deepspeed, numpy, torch
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # it would be compiled
deepspeed.init_distributed()
def globals_now():
    log = logging.getLogger("DeepSpeed")
    randoms = random.getstate(), numpy.random.get_state()[1].tolist()
    return randoms, torch.get_num_threads(), gc.get_freeze_count(), log.level, list(log.filters), dict(os.environ)
before = globals_now()
exec(open("loop.py").read())
assert globals_now() == before and "peft" not in sys.modules
if weights:
    torch.save(weights, "weights.pt")
"""


def _run_the_readme(folder, text):
    (folder / "loop.py").write_text(text)
    (folder / "watched.py").write_text(WATCHED)
    with contextlib.ExitStack() as stack:  # the `deepspeed` command would import torch twice more
        start = functools.partial(rig.process, "python", "watched.py", log=folder / "log", cwd=folder)
        ranks = [stack.enter_context(start(**variables)) for variables in rank_variables(2)]
        assert [rank.wait(200) for rank in ranks] == [0, 0], (folder / "log").read_text()[-3000:]
    return torch.load(folder / "weights.pt")


def _exec(text):
    exec(text, found := {})
    return {name: tensor.numpy() for name, tensor in found["weights"].items()}


def test_the_readmes_loop_resumes_needs_no_peft_and_changes_nothing_global(tmp_path, monkeypatch):
    assert len(README_LOOP.strip().splitlines()) <= 27 and README_LOOP.count("end=40") == 1
    for name in ("whole", "broken"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "broken")
    rig.on_ranks(1, _exec, README_LOOP.replace("end=40", "end=13"))
    resumed = _run_the_readme(tmp_path / "broken", README_LOOP)
    monkeypatch.chdir(tmp_path / "whole")
    whole = rig.on_ranks(1, _exec, README_LOOP)[0]
    rig.assert_close(whole, resumed, 1e-4)
    assert store.verify(tmp_path / "broken/runs/plain")["engine"]["global_steps"] == 40


def test_the_readmes_loop_gives_every_rank_a_row_in_a_short_last_batch(tmp_path, monkeypatch):
    loop = README_LOOP.replace("256", "9").replace("batch_size=32", "batch_size=4").replace("end=40", "end=6")
    # Like a transformer, this model can't reshape an empty batch.
    fussy = "model.register_forward_pre_hook(lambda _, args: args[0].view(len(args[0]), -1))\noptimizer ="
    weights = []
    for ranks in (1, 2):
        (tmp_path / str(ranks)).mkdir()
        monkeypatch.chdir(tmp_path / str(ranks))
        weights.append(rig.on_ranks(ranks, _exec, loop.replace("optimizer =", fussy))[0])
    rig.assert_close(weights[1], {name: torch.tensor(values) for name, values in weights[0].items()})


def _engine(stage, seed, schedule):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 3000), nn.BatchNorm1d(3000), nn.Linear(3000, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 50_000}
    if schedule == "DeepSpeed's":
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.001, "warmup_num_steps": 9}}
    torchs = (lambda inner: torch.optim.lr_scheduler.StepLR(inner, 1, 0.5)) if schedule == "torch's" else None
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=torchs, config=config)[0]


def _steps(engine, count):
    for _ in range(count):
        engine.backward(engine(torch.arange(8.0).view(2, 4) ** engine.global_steps % 3).square().mean())
        engine.step()
    weights = state.gather_trained(engine.module) | dict(engine.module.named_buffers())
    return {name: tensor.numpy() for name, tensor in weights.items()}, engine.get_lr(), engine.global_steps


def _save_and_load(folder):
    found = []
    for schedule, (old, new) in {"DeepSpeed's": (3, 1), "torch's": (0, 3)}.items():
        first, second = _engine(old, 0, schedule), _engine(new, 1, schedule)
        assert checkpoint.load(first, folder / schedule, missing_ok=True) == {}
        _steps(first, 3)
        with (
            patch.object(writing, "MIN_FILE_SHARD_BYTES", 1000),
            patch.object(store, "write_tensors", wraps=store.write_tensors) as write,
        ):
            checkpoint.save(
                first,
                folder / schedule,
                step=3,
                optimizer="mine",
                seen={1: (2, 3)},
                mine={"mean": torch.ones(2), 7: (1, "a")},
            )
        assert write.call_count  # each rank writes its own share
        distributed.current().on_main(lambda name=schedule: (folder / name).rename(folder / (files.REPLACED + name)))
        notes = checkpoint.load(second, folder / schedule, missing_ok=True)  # as after a kill between two renames
        assert (
            (notes["step"], notes["optimizer"]) == (3, "mine")
            and notes["mine"][7] == (1, "a")
            and notes["mine"]["mean"].tolist() == [1, 1]
        )
        assert notes["seen"] == {1: (2, 3)}
        found.append((_steps(first, 2), _steps(second, 2)))
    with pytest.raises(UserError, match="is not a checkpoint, and saving would replace it"):
        checkpoint.save(first, folder)
    return found


def test_a_plain_module_gets_its_buffers_scheduler_and_step_count_back(tmp_path):
    for (expected, *progress), (found, *resumed) in rig.on_ranks(2, _save_and_load, tmp_path)[0]:
        assert resumed == progress and progress[1] == 5
        rig.assert_close(found, {name: torch.tensor(value) for name, value in expected.items()})


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["pooler"], "use_dora": True}])
def test_a_teachers_adapter_is_not_shipped(model, options, tmp_path):
    config = peft.LoraConfig(target_modules=["query"], task_type="SEQ_CLS", init_lora_weights=False, **options)
    both = peft.get_peft_model(tiny.stock(model("bert")), config)
    both.save_pretrained(tmp_path)
    both.add_adapter("teacher", peft.LoraConfig(target_modules=["query", "value"], task_type="SEQ_CLS", **options))
    rig.assert_close(state.gather_adapter(both), rig.tensors(tmp_path), 0)
    frozen = tiny.stock(model("bert")).requires_grad_(False)
    rig.assert_close(state.gather_adapter(nn.ModuleList([frozen, both])), rig.tensors(tmp_path), 0)


class _Words:
    def cost(self, example):
        return 1000

    def encode(self, example):
        return [batches.Piece(example, (1, 1))]


def test_predict_leaves_each_module_in_its_mode_though_it_is_not_read_to_its_end():
    model = nn.Sequential(nn.Dropout(), nn.Dropout().eval())

    def forward(batch):
        return [model[0].training for _ in batch.pieces]

    assert next(batches.predict(model, "abc", _Words(), forward, 1, distributed.alone("cpu"))) == ("a", [False])
    assert [module.training for module in model] == [True, False] and torch.is_grad_enabled()


def _shares_errors_and_sums():
    world = distributed.start()
    with pytest.raises(ZeroDivisionError):
        world.on_main(lambda: 1 / 0)
    with pytest.raises(FileNotFoundError):
        world.host_first(lambda: world.rank and open("/no/such/file").close())
    return world.total({"both": 1, f"rank {world.rank}": 2}), world.total({"both": 0}), world.total({})


def test_any_error_on_one_rank_is_raised_on_all_and_sums_take_any_names():
    assert rig.on_ranks(2, _shares_errors_and_sums) == [({"both": 2, "rank 0": 2, "rank 1": 2}, {"both": 0}, {})] * 2


@dataclass(frozen=True, kw_only=True)
class WithPaths(Options):
    notes: Path = flag(Path("a"), "A path.")
    more: tuple[Path, ...] = flag((), "Several.")


def test_a_path_field_is_a_path_when_typed_and_when_resumed(tmp_path):
    typed = flags.parse(WithPaths, ["--notes", "b", "--more", "c", "d", "--out", str(tmp_path)])
    (tmp_path / "last").mkdir()
    (tmp_path / "config.json").write_text(files.to_json(vars(typed) | {"run_id": "x"}))
    for cfg in (typed, flags.parse(WithPaths, ["--out", str(tmp_path)])):
        assert (cfg.notes, cfg.more) == (Path("b"), (Path("c"), Path("d")))


def test_groups_have_their_own_rates_and_a_misspelt_one_is_refused():
    model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 1, bias=False)})
    found = optim.groups(model, 0.1, 0.5, {"head": 0.2, "tower": None})
    assert [(group["lr"], group["weight_decay"]) for group in found] == [(0.1, 0.5), (0.1, 0), (0.2, 0.5)]
    with pytest.raises(UserError, match="the rate for haed matches nothing"):
        optim.groups(model, 0.1, 0.5, {"haed": 0.3})
    assert optim.groups(model, 0.1, 0.5, {"head": 0})[-1]["lr"] == 0


def test_nested_state_is_restored_into_the_objects_that_the_loop_holds():
    trained = nn.Linear(1, 1)
    serialized = user_state.Serialized()
    serialized.add(
        "state", {"by set": {"losses": [1, 2], "mean": torch.ones(2)}, "heads": [trained], "pair": [[3], [4]]}
    )
    losses, mean, head = [], torch.zeros(2), nn.Linear(1, 1)
    target = {"by set": {"losses": losses, "mean": mean}, "heads": [head], "pair": [[]] * 2, "new": 5}
    user_state.fill(target, serialized.get("state", torch.device("cpu")))
    assert (losses, mean.tolist(), head.weight.item()) == ([1, 2], [1, 1], trained.weight.item())
    assert (target["pair"], target["new"]) == ([[3], [4]], 5)


def test_a_containers_limit_bounds_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed.host, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert distributed.host_memory() > distributed.free_memory() > 1000
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
    assert (distributed.host_memory(), distributed.free_memory()) == (1000, 600)
