"""What training gains, against other tools on the same data and steps. All are judged by our metrics."""

import csv
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, peers, sets
from engine import distributed
from engine.data import pictures
from engine.log import tracking
from engine.rerank import Reranker, evaluation, groups

import peft
import torch
import transformers
import tyro

Work = Literal["code", "trecqa", "banking77", "scifact", "emoji", "sst2", "intents"]
# Steps, queries a step, seeds, test queries, and the pairs a call at which the peer is fastest.
RERANKING = {
    "code": (50, 16, 1, 200, 4),
    "trecqa": (10, 16, 3, 100, 16),
    "banking77": (60, 16, 3, 200, 16),
    "scifact": (6, 8, 1, 40, 4),
}
# Model, its flags, the rate of PEFT's prompt tuning (our default), and the kinds.
PROMPTS = {
    "sst2": (
        "google-t5/t5-small",
        ("--label-words", "negative", "positive"),
        3.0,
        ("plain", "residual", "combine", "full"),
    ),
    "intents": ("sentence-transformers/all-MiniLM-L6-v2", (), 0.01, ("plain",)),
}


@dataclass(frozen=True)
class Config:
    data: Path
    """The folder that holds trecqa/, banking77/, scifact/, emoji/ and sst2/."""
    work: tuple[Work, ...] = get_args(Work)
    scale: int = 10 if common.CUDA else 1
    """Multiplies the steps and the test queries."""


def _read(path: Path) -> groups.Groups:
    return groups.Groups(groups.read([str(path)], groups.Sources(), distributed.alone("cpu"), "test", "dev"))


def _ndcg(scored: Any) -> float:
    metrics = evaluation.Metrics()
    for group, scores in scored:
        metrics.add(group, scores)
    return metrics.result("test")["nDCG@10"]


def tested(model: Any, test: Path) -> float:
    reranker = Reranker(model)
    return _ndcg(evaluation.score(reranker.scorer, _read(test), reranker.world))


def bm25(test: Path) -> float:
    """The retriever's own scores, or where there are none BM25 over all the candidates."""
    found = list(_read(test))
    if found[0].retriever:
        return _ndcg((group, group.retriever) for group in found)
    texts = sorted({doc.text for group in found for doc in group.docs})
    ranked = zip(*sets.bm25([group.query.text for group in found], texts, len(texts)), strict=True)
    by_text = ({texts[at]: float(score) for at, score in zip(*one, strict=True)} for one in ranked)
    return _ndcg(
        (group, [scores[doc.text] for doc in group.docs]) for group, scores in zip(found, by_text, strict=True)
    )


def ours(rows: list[Any], batch_size: int, seed: int, test: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        train, began = common.write_rows(Path(name, "rows"), rows), time.perf_counter()
        out = common.train(
            "lora_rerank", "--train", train, "--batch-size", batch_size, "--seed", seed, "--out", Path(name, "run")
        )
        return time.perf_counter() - began, tested(out / "last", test)


def theirs(rows: list[Any], batch_size: int, seed: int, test: Path, micro: int) -> tuple[float, float]:
    import sentence_transformers.cross_encoder  # noqa: F401 - imports are timed on neither side

    began = time.perf_counter()
    model = peers.cross_encoder(
        common.MINILM, None, seed, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )  # as ours
    peers.fit(model, rows, batch_size, micro, 1e-3, seed)
    seconds, found = time.perf_counter() - began, list(_read(test))
    pairs = [(group.query.text, doc.text) for group in found for doc in group.docs]
    scores = iter(model.predict(pairs, batch_size=8, activation_fn=torch.nn.Identity()).tolist())
    return seconds, _ndcg((group, [next(scores) for _ in group.docs]) for group in found)


def reranking(cfg: Config, work: str, scratch: Path) -> list[dict[str, Any]]:
    steps, batch_size, seeds, queries, micro = RERANKING[work]
    steps, pool, held_out = steps * cfg.scale, *(getattr(sets, work)(cfg.data, split) for split in ("train", "test"))
    test = common.write_rows(
        scratch / "test", random.Random(0).sample(held_out, min(len(held_out), queries * cfg.scale))
    )
    found: dict[str, list[Any]] = {"zeroloop": [], "sentence-transformers": [], "the same, in our time": []}
    for seed in range(seeds):
        rows = sets.drawn(pool, steps * batch_size, 4, seed)
        fast = common.run(ours, rows, batch_size, seed, test)
        slow = common.run(theirs, rows, batch_size, seed, test, micro, join=False)
        fewer = max(1, round(steps * fast[0] / slow[0]))
        brief = common.run(theirs, rows[: fewer * batch_size], batch_size, seed, test, micro, join=False)
        for runs, result in zip(found.values(), ((steps, *fast), (steps, *slow), (fewer, *brief)), strict=True):
            runs.append(result)
    table = [
        {"model": "BM25", "nDCG@10": bm25(test)},
        {"model": "untuned", "nDCG@10": common.run(tested, common.MINILM, test)},
    ]
    for name, runs in found.items():
        taken, seconds, values = zip(*runs, strict=True)
        row = {"model": name, "nDCG@10": statistics.mean(values), "lowest": min(values), "highest": max(values)}
        table.append(row | {"steps": statistics.mean(taken), "seconds": statistics.mean(seconds), "seeds": seeds})
    return table


def gap_to_stock(adapter: Path, row: dict[str, Any]) -> float:
    """The greatest difference between our scores and those of stock PEFT with the model's own processor."""
    ours, docs = Reranker(adapter, precision="fp32"), row["pos"] + row["neg"]
    base = transformers.AutoModelForImageTextToText.from_pretrained(common.SMOLVLM, dtype=torch.float32)
    model, spec = peft.PeftModel.from_pretrained(base, adapter).eval(), ours.spec
    processor = transformers.AutoProcessor.from_pretrained(common.SMOLVLM, **peers.ONE_TILE)
    fields = {"instruction": spec.instruction, "query": row["query"], "query_pictures": "", "document": "<image>"}
    text = str(spec.template).format(**fields)
    gaps = []
    for doc, score in zip(docs, ours.score(row["query"], docs), strict=True):
        inputs = processor(
            text=text, images=[pictures.load(doc["image"])], add_special_tokens=False, return_tensors="pt"
        )
        with torch.no_grad():
            yes, no = model(**inputs).logits[0, -1, list(spec.answers)].tolist()
        gaps.append(abs(yes - no - score))
    return max(gaps)


def emoji(cfg: Config, scratch: Path) -> list[dict[str, Any]]:
    train, dev = (sets.emoji(cfg.data, split, min(12 * cfg.scale, 24)) for split in ("train", "dev"))
    files = ("--train", common.write_rows(scratch / "train", train), "--dev", common.write_rows(scratch / "dev", dev))
    options = ("--batch-size", 4, "--group-size", 4, "--epochs", 2, "--out", scratch / "run")
    out = common.run(common.train, "lora_rerank", "--model", common.SMOLVLM, *files, *options)
    *rows, last = (
        {"step": row["step"], "nDCG@10": row["dev/nDCG@10"]} for row in tracking.read_metrics(out) if "lr" not in row
    )
    return [*rows, last | {"gap to stock PEFT": common.run(gap_to_stock, out / "last", dev[0], join=False)}]


def peft_prompt(
    name: str, lr: float, train: list[Any], dev: Path, flags: tuple[str, ...], test_argv: tuple[Any, ...]
) -> float:
    """PEFT's prompt tuning under Trainer, from sampled vocabulary. Our evaluation scores it, at step 0 of a new run."""
    tokenizer, classes = transformers.AutoTokenizer.from_pretrained(name), sorted({row["label"] for row in train})
    if flags:
        model, collator = (
            transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
            transformers.DataCollatorForSeq2Seq(tokenizer),
        )
    else:
        model, collator = (
            transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes)),
            None,
        )
    answers = [tokenizer(word)["input_ids"] for word in flags[1:]] or range(len(classes))
    examples = [tokenizer(row["text"]) | {"labels": answers[classes.index(row["label"])]} for row in train]
    torch.manual_seed(0)
    config = peft.PromptTuningConfig(
        task_type="SEQ_2_SEQ_LM" if flags else "SEQ_CLS", num_virtual_tokens=20, prompt_tuning_init="SAMPLE_VOCAB"
    )
    model, settings = peft.get_peft_model(model, config), transformers.TrainingArguments(**peers.arguments(16, 16, lr))
    transformers.Trainer(model, settings, collator, list(map(dict, examples)), processing_class=tokenizer).train()
    model.save_pretrained(dev.with_name("peft"))
    return common.history("prompt_tune", *test_argv, "--init-from", dev.with_name("peft"), "--max-steps", 1)[0][
        "dev/accuracy"
    ]


def prompts(cfg: Config, work: str, scratch: Path) -> list[dict[str, Any]]:
    def sample(path: str, count: int) -> list[dict[str, str]]:
        with (cfg.data / path).open(newline="") as file:
            cells = (
                list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
                if work == "sst2"
                else list(csv.reader(file))[1:]
            )
        return [
            {"text": text, "label": label}
            for text, label in random.Random(0).sample(cells, min(len(cells), count * cfg.scale))
        ]

    name, flags, lr, kinds = PROMPTS[work]
    files = ("sst2/train.tsv", "sst2/dev.tsv") if work == "sst2" else ("banking77/train.csv", "banking77/test.csv")
    train, dev = (
        sample(files[0], 640 if work == "sst2" else 1600),
        common.write_rows(scratch / "dev", sample(files[1], 200)),
    )
    argv, table = ("--model", name, "--train", common.write_rows(scratch / "train", train), "--dev", dev, *flags), []
    for kind in kinds:
        rows = common.run(common.history, "prompt_tune", *argv, *(("--full",) if kind == "full" else ("--kind", kind)))
        table.append(
            {
                "kind": kind,
                "before": rows[0]["dev/accuracy"],
                "accuracy": rows[-1]["dev/accuracy"],
                "steps": rows[-1]["step"],
            }
        )
    return [
        *table,
        {
            "kind": "PEFT under Trainer",
            "accuracy": common.run(peft_prompt, name, lr, train, dev, flags, argv, join=False),
        },
    ]


def main(cfg: Config) -> None:
    for work in cfg.work:
        with tempfile.TemporaryDirectory() as scratch:
            measure = reranking if work in RERANKING else prompts
            rows = emoji(cfg, Path(scratch)) if work == "emoji" else measure(cfg, work, Path(scratch))
        common.report(f"quality-{work}", rows)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
