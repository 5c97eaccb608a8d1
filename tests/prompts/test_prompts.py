import json
import random
import shutil

from engine import distributed, log
from engine.config import Options
from engine.data import sets
from engine.errors import UserError
from engine.prompts import data, evaluation

import pytest
import reference
import rig
import tiny
import torch
from transformers import AutoTokenizer

ROWS = tiny.labelled(7)


@pytest.fixture
def base(tmp_path):
    return {
        "recipe": "prompt_tune",
        "train": tiny.write(tmp_path / "rows", ROWS),
        "n_tokens": 3,
        "zero": 3,
        "micro_tokens": 40,
    }


def prompt(folder):
    return rig.tensors(folder, "adapter*")["prompt_embeddings"]


def test_gradients_match_stock_peft_on_unpadded_examples_and_text_starts_the_prompt(base, model, tmp_path):
    kinds = ("t5", "bart", "bert")
    many = (
        rig.GRADIENTS
        | base
        | {"model": model(kind), "init_text": "red cat", "out": tmp_path / kind, "grad_checkpoint": kind != "bert"}
        for kind in kinds
    )
    for kind, outcome in zip(kinds, rig.launch(2, *many), strict=True):
        tokenizer = AutoTokenizer.from_pretrained(model(kind))
        stock = reference.prompted(model(kind), outcome.out / "first")
        ids = torch.tensor(tokenizer.encode("red cat", add_special_tokens=False) * 2)[:3]
        assert torch.equal(prompt(outcome.out / "first"), stock.get_input_embeddings()(ids))
        losses = [
            reference.class_losses(stock, tokenizer, row["text"])[("cat", "dog", "fish").index(row["label"])]
            for row in ROWS
        ]
        (
            sum(losses) / (len(ROWS) * (1 if kind == "bert" else 3))
        ).backward()  # a label word is three tokens with its frame
        found = {"prompt": rig.gradients(outcome.out)["prompt_encoder.default.vectors"]}
        rig.assert_close(found, {"prompt": stock.prompt_encoder["default"].embedding.weight.grad}, 1e-5, kind)


def test_mixing_earlier_prompts_generation_and_own_metrics(base, model, tmp_path):
    (tmp_path / "mine.py").write_text("def sizes(predictions, references):\n    return {'count': len(references)}\n")
    targets = tiny.write(
        tmp_path / "targets", [{"text": row["text"], "text2": "a", "target": "red cat"} for row in ROWS]
    )
    t5, earlier = base | {"model": model("t5")}, [tmp_path / "0/last", tmp_path / "1/last"]
    mixing = t5 | {"kind": "combine", "pretrained_prompts": earlier}
    source = t5 | {"label_words": ["cat=red", "dog=blue", "fish=green"], "zero": 0}
    *_, short = rig.launch(
        1,
        *(source | {"seed": seed, "out": tmp_path / f"{seed}"} for seed in (0, 1)),
        mixing | {"out": tmp_path / "short", "n_tokens": 2},
        ok=False,
    )
    writing = t5 | {"train": targets, "dev": [f"x={targets}"], "out": tmp_path / "written", "max_target_length": 6}
    writing |= {"full": True, "lr": 0.05, "epochs": 12, "eval_every": 12, "dropout": 0, "micro_tokens": 999}
    free, soft, written = rig.launch(
        2,
        mixing | {"out": tmp_path / "free"},
        mixing | {"out": tmp_path / "soft", "temperature": 0.5},
        writing | {"metrics": ["exact_match", f"{tmp_path}/mine.py:sizes"]},
    )
    sources = torch.stack([prompt(folder) for folder in earlier], 1)
    for outcome, weigh in ((free, lambda w: w), (soft, lambda w: (w / 0.5).softmax(1))):
        ((name, weights),) = ((n, t) for n, t in rig.tensors(outcome.out / "last").items() if n.startswith("master/"))
        assert name.endswith("weights") and weights.std() > 0
        torch.testing.assert_close(prompt(outcome.out / "last"), (weigh(weights)[:, :, None] * sources).sum(1))
    assert "has shape (3, 16), not (2, 16)" in short.error
    first, last = rig.history(written.out)[0], rig.history(written.out)[-1]
    assert (first["x/exact_match"], last["x/exact_match"], last["x/count"]) == (0, 1, 7)
    assert written.result == written.out and json.loads((written.out / "config.json").read_text())["trains"].startswith(
        "training"
    )


def test_metrics_match_scikit_learn():
    from sklearn import metrics

    rng = random.Random(0)
    said, true = rng.choices("abcd", k=50), rng.choices("abc", k=50)
    assert evaluation.macro_f1(said, true) == pytest.approx(metrics.f1_score(true, said, average="macro"))
    assert evaluation.matthews(said, true) == pytest.approx(metrics.matthews_corrcoef(true, said))
    assert (
        evaluation.accuracy(said, true) == metrics.accuracy_score(true, said)
        and evaluation.matthews(["a"] * 50, true) == 0
    )


def test_a_metric_keeps_the_direction_that_it_states(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import numpy, engine.log\n"
        "def both(said, true): return {'errors': engine.log.LowerIsBetter(1), 'count': numpy.int64(2)}\n"
        "def bare(said, true): return 3\n"
    )
    found = {}
    for metric in (*evaluation.METRICS, f"{tmp_path}/mine.py:both", f"{tmp_path}/mine.py:bare"):
        found |= evaluation.measure(metric, ["a", "b"], ["a", "a"])
    built_in = dict.fromkeys(evaluation.METRICS, log.HigherIsBetter)
    own = {"errors": log.LowerIsBetter, "count": float, "bare": float}
    assert {name: type(value) for name, value in found.items()} == built_in | own


def test_tables(tmp_path):
    def read(text, train=None):
        (path := tmp_path / f"{len(text)}.tsv").write_text(text)
        return sets.read(
            [str(path)],
            Options(),
            distributed.alone("cpu"),
            data.data_format(train),
            "set",
            "dev" if train else "train",
        )

    train = read('"a good one\t10\nnot, at all"\t2.0\n')
    assert list(train) == [{"texts": ['"a good one'], "label": "10"}, {"texts": ['not, at all"'], "label": "2"}]
    assert train.facts["classes"] == ["2", "10"]
    assert read("idx\tquestion\tsentence\tlabel\n0\twhy so\tjust so\tTRUE\n")[0] == {
        "texts": ["why so", "just so"],
        "label": "true",
    }
    with pytest.raises(UserError, match=":2: the label '3' is not in the training data"):
        read("a b\t2\nc d\t3\n", train)


def test_tables_that_could_be_misread(tmp_path):
    def read(text):
        (path := tmp_path / f"{len(text)}.tsv").write_text(text)
        return sets.read([str(path)], Options(), distributed.alone("cpu"), data.data_format(), "set")

    assert read("question\tanswer\tis_duplicate\na\tb\t1\n")[0] == {"texts": ["a", "b"], "label": "1"}
    assert read("a b\t1.1\nc d\t1.10\ne f\t2.0E+00\n").facts["classes"] == ["1.1", "1.10", "2"]
    for text in ("7\tsome text\t1\n", "".join(f"a spam\tmessage {at} here\n" for at in range(30))):
        with pytest.raises(UserError, match="can't tell what the columns are"):
            read(text)


def test_frozen_prompts_resume_without_their_sources_and_hot_words_are_refused(base, model, tmp_path):
    base |= {"model": model("distilbert"), "max_steps": 2}
    source = tmp_path / "source/last"
    runs = {
        "residual": {"kind": "residual", "init_from": source, "hot_modules": ["up", "down"]},
        "mixed": {"kind": "combine", "pretrained_prompts": [source, tmp_path / "source/first"]},
    }
    many = [
        base | own | {"out": tmp_path / f"{n}{stop}", "stop_at": stop} for n, own in runs.items() for stop in (1, None)
    ]
    refusals = [
        base | one | {"out": tmp_path / "no"}
        for one in ({"hot_modules": ["word_embeddings"]}, {"model": model("llama")})
    ]
    _, hot, causal = rig.launch(1, base | {"out": source.parent, "zero": 0}, *refusals, ok=False)
    rig.launch(2, *many)
    shutil.rmtree(source.parent)
    resumed = rig.launch(2, *(one | {"stop_at": None} for one in many[::2]))
    for name, outcome in zip(runs, resumed, strict=True):
        rig.assert_same_run(outcome.out, tmp_path / f"{name}None")
    assert "can't train beside a prompt" in hot.error and "is a causal LM" in causal.error
