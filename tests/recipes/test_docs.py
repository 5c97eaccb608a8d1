"""The manual's examples run, and its links resolve."""

import importlib
import json
import os
import random
import re
import runpy
import shlex
import subprocess

from engine import cli
from engine.config import flags
from engine.sampler import MegaBatchSampler

import edits
import peft
import pytest
import rig
import tiny
import torch
import transformers

DOCS = rig.ROOT / "docs"
PAGES = [rig.ROOT / "README.md", rig.ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
WALK = edits.section("rerankers.md", "From a BEIR folder to a served model")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    return [
        shlex.split(line, comments=True)
        for block in blocks(text, "sh")
        for line in block.replace("\\\n", " ").splitlines()
    ]


def recipe_call(words):
    at = next(at for at, word in enumerate(words) if word.startswith("recipes/"))
    return importlib.import_module(words[at].removesuffix(".py").replace("/", ".")), words[at + 1 :]


def _walk(folder, model):
    os.chdir(folder)
    for words in commands(WALK):
        words = [word.replace("$MODEL", str(model)) for word in words]
        if words[0] == "zeroloop":
            cli.main(words[1:])
        else:
            recipe, argv = recipe_call(words)
            recipe.main(flags.parse(recipe.Config, argv))


def test_from_a_beir_folder_to_a_served_model(model, tmp_path, monkeypatch, capsys):
    rng, data = random.Random(0), tmp_path / "data"
    (data / "qrels").mkdir(parents=True)
    texts = [tiny.sentence(rng) for _ in range(30)]
    tiny.write(data / "corpus.jsonl", [{"_id": at, "title": "", "text": text} for at, text in enumerate(texts)])
    tiny.write(data / "queries.jsonl", [{"_id": at, "text": text[:12]} for at, text in enumerate(texts)])
    for split, queries in (("train", range(20)), ("dev", range(20, 30))):
        (data / f"qrels/{split}.tsv").write_text(
            "query-id\tcorpus-id\tscore\n" + "".join(f"{at}\t{at}\t1\n" for at in queries)
        )
    rig.on_ranks(1, _walk, tmp_path, model("bert"))
    assert len((tmp_path / "dev.trec").read_text().splitlines()) == 10 * 20
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    for block in blocks(WALK, "python"):
        exec(block, {})
    ranked, served = capsys.readouterr().out.splitlines()
    assert json.loads(served) == pytest.approx([dict(eval(ranked))[1]], abs=1e-5)


def test_every_documented_recipe_command_parses():
    found = [words for page in PAGES for words in commands(page.read_text())]
    calls = [recipe_call(words) for words in found if any(word.startswith("recipes/") for word in words)]
    assert len(calls) >= 8
    for recipe, argv in calls:
        flags.given(recipe.Config, [word for word in argv if word != "…"])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def resolves(folder, link):
    """Whether the file is there, and has a heading to which GitHub gives that anchor."""
    name, _, anchor = link.partition("#")
    target = folder / name
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    links = re.findall(r"\]\((?!https?:)(.*?)\)", prose(page))
    assert links
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not resolves(page.parent, link)] == []


def test_every_page_that_the_source_names_exists():
    sources = [path for folder in ("engine", "recipes", "benchmarks") for path in (rig.ROOT / folder).rglob("*.py")]
    named = {link for path in sources for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert named
    assert [link for link in named if not resolves(rig.ROOT, link)] == []


def _own_recipe(path, argv):
    recipe = runpy.run_path(str(path))
    recipe["main"](flags.parse(recipe["Config"], argv))


def page_of(release, name):
    """A page as a release had it, or with None as it is today."""
    if release is None:
        return (DOCS / name).read_text()
    shown = subprocess.run(["git", "show", f"{release}:docs/{name}"], cwd=rig.ROOT, capture_output=True, text=True)
    if shown.returncode:
        pytest.skip("this checkout has no history")
    return shown.stdout


@pytest.mark.parametrize("release", [None, "5eee48b"], ids=["today", "0.2"])
def test_the_example_recipe_learns_the_same_on_any_layout(release, model, rows, tmp_path):
    (path := tmp_path / "bi_encoder.py").write_text(blocks(page_of(release, "your-own-recipe.md"), "python")[0])
    base = {
        "model": model("bert"),
        "train": rows[0],
        "dev": rows[0],
        "epochs": 4,
        "dropout": 0,
        "lr": 0.01,
        "eps": 1e-3,
        "temperature": 0.1,
    }
    for ranks, stage in ((1, 1), (2, 3)):
        rig.on_ranks(ranks, _own_recipe, path, rig.words(base | {"zero": stage, "out": tmp_path / f"{stage}"}))
    rows, other = (rig.history(tmp_path / stage) for stage in "13")
    assert rows[-2]["loss"] < rows[1]["loss"] and rows[-1]["dev/AP"] >= rows[0]["dev/AP"]
    assert [row.get("loss") or row["dev/AP"] for row in rows] == pytest.approx(
        [row.get("loss") or row["dev/AP"] for row in other], abs=1e-4
    )
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(model("bert")), tmp_path / "3/best")
    assert loaded(torch.tensor([[1, 30, 2]])).last_hidden_state.shape == (1, 3, 16)


def test_the_pieces_work_inside_a_trainer_script(model, adapter, tmp_path):
    exec(blocks(edits.section("start.md", "Moving from Trainer"), "python")[0], example := {})
    adapted, seen = peft.PeftModel.from_pretrained(tiny.stock(model("llama")), adapter("llama"), is_trainable=True), []
    adapted.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append((args[0][:, 0] - 20).tolist()))
    data = [{"input_ids": [20 + at, 9], "labels": [20 + at, 9]} for at in range(7)]
    settings = transformers.TrainingArguments(
        str(tmp_path), per_device_train_batch_size=3, num_train_epochs=2, save_strategy="no", use_cpu=True
    )
    trainer = example["MyTrainer"](adapted, settings, train_dataset=data)
    trainer.train()
    trainer.save_adapter(tmp_path / "ours")
    adapted.save_pretrained(tmp_path / "theirs")
    rig.assert_close(rig.tensors(tmp_path / "ours"), rig.tensors(tmp_path / "theirs"), 0)
    first, second = MegaBatchSampler(7, 3, settings.seed), MegaBatchSampler(7, 3, settings.seed)
    second.set_epoch(1)
    assert seen == [*first, *second]
