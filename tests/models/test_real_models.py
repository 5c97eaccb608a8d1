"""Published models, from the hub."""

import json

from engine.rerank import Reranker, evaluation

import pytest
import reference
import rig
import tiny
from readers import read

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


def test_untuned_minilm_on_trecqa_and_a_constant_scorer(public, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (scored,) = rig.launch(1, {"recipe": "score_rerank", "data": public / "trecqa/test.csv"})
    found, constant = json.loads(scored.output.splitlines()[-1]), evaluation.Metrics()
    assert (found["AP"], found["nDCG@10"], found["queries"]) == pytest.approx((0.8793, 0.9139, 89), abs=1e-4)
    for group in read(public / "trecqa/test.csv"):
        constant.add(group, [0.0] * len(group.docs))
    assert constant.result("test")["AP"] < 0.5


def test_smollm_scores_in_stock_peft_as_it_did_in_evaluation(tmp_path):
    rows = [{"query": "capital of France?", "pos": ["Paris."], "neg": ["Bees make honey.", "Rome."]}]
    data = tiny.write(tmp_path / "rows", rows)
    (run,) = rig.launch(
        1, {"model": SMOLLM, "train": data, "dev": data, "lora_targets": "v_proj", "lr": 0.01, "out": tmp_path / "run"}
    )
    ours, docs = Reranker(run.out / "last"), rows[0]["pos"] + rows[0]["neg"]
    template = ours.spec.template.replace("{instruction}", ours.spec.instruction)
    score = reference.scorer(stock := tiny.stock(SMOLLM, run.out / "last"), SMOLLM, template)
    theirs = [score(rows[0]["query"], doc).item() for doc in docs]
    assert ours.score(rows[0]["query"], docs) == pytest.approx(theirs, abs=1e-3)
    assert rig.history(run.out)[-1]["dev/AP"] == pytest.approx(reference.mean_average_precision(score, rows))
    with stock.disable_adapter():
        assert abs(score(rows[0]["query"], docs[0]).item() - theirs[0]) > 0.01
