"""A pair that fits is whole, and one that does not is cut as stock tools cut it."""

import functools
import json
import shutil

from engine import cli
from engine.rerank import Reranker
from engine.retrieval.groups import Group, Item

import pytest
import tiny
import torch
from sentence_transformers import CrossEncoder

load = functools.cache(Reranker)


def ids(reranker, cats, dogs, **more):
    group = Group(Item(" cat" * cats), [], [], **more)
    return reranker.builder.tokens(group, [Item(" dog" * dogs)])[0].ids.tolist()


def kept(reranker, cats, dogs, **more):
    text = reranker.source.tokenizer.stock.decode(ids(reranker, cats, dogs, **more))
    return text.count("cat"), text.count("dog")


@pytest.mark.parametrize("limit", [20, 21])
def test_a_frame_has_the_ids_of_longest_first(model, limit):
    reranker = load(model("bert"), max_length=limit)
    stock = reranker.source.tokenizer.stock
    for cats in range(1, 25):
        for dogs in range(1, 25):
            theirs = stock(" cat" * cats, " dog" * dogs, truncation="longest_first", max_length=limit)
            assert ids(reranker, cats, dogs) == theirs["input_ids"], (cats, dogs)


def test_a_template_loses_its_documents_end_and_then_its_querys(model):
    template = "<|im_start|>{instruction}Query:{query}\nDocument:{document}<|im_end|>\n"
    fixed = load(model("llama"), template=template, instruction="").builder.fixed
    reranker = load(model("llama"), template=template, instruction="", max_length=fixed + 40)
    lengths = {(38, 2): (38, 2), (2, 38): (2, 38), (25, 50): (25, 15), (50, 50): (30, 10), (50, 3): (37, 3)}
    assert {given: kept(reranker, *given) for given in lengths} == lengths
    text = reranker.source.tokenizer.stock.decode(ids(reranker, 50, 50))
    assert text.replace(" cat", "").replace(" dog", "") == "<|im_start|>Query:\nDocument:<|im_end|>\n"
    assert kept(reranker, 1, 1, instruction=" cat" * 38) == (39, 1)


def test_a_querys_own_limit_holds_for_every_pair(model):
    reranker = load(model("bert"), max_length=20, max_query_length=4)
    assert (kept(reranker, 9, 1), kept(reranker, 9, 30)) == ((4, 1), (4, 13))


@pytest.mark.parametrize(("saved", "expected"), [({}, [(8, 2), (8, 9)]), ({"spares_query": True}, [(14, 2), (8, 9)])])
def test_a_checkpoint_keeps_the_rule_that_it_was_saved_with(adapter, tmp_path, saved, expected):
    folder = shutil.copytree(adapter("bert"), tmp_path / "stored")
    spec = {"task": "rerank", "scorer": "cross-encoder", "max_length": 20}
    (folder / "zeroloop.json").write_text(json.dumps(spec | saved))
    reranker = Reranker(folder)
    assert [kept(reranker, 14, 2), kept(reranker, 15, 12)] == expected


@pytest.mark.parametrize(("kind", "template"), [("bert", None), ("llama", tiny.TEMPLATE)])
def test_an_export_scores_long_pairs_as_cross_encoder_does(adapter, tmp_path, kind, template):
    folder = shutil.copytree(adapter(kind), tmp_path / "checkpoint")
    Reranker(folder, max_length=60, template=template).spec.save(folder)
    cli.main(["export", str(folder), "--out", str(tmp_path / "export")])
    lengths = [(34, 2), (2, 90), (28, 90)] + ([] if template else [(90, 2), (50, 40), (40, 50)])
    pairs = [("cat" + " cat" * cats, "dog" + " dog" * dogs) for cats, dogs in lengths]
    theirs = CrossEncoder(str(tmp_path / "export")).predict(pairs, activation_fn=torch.nn.Identity())
    ours = Reranker(folder)
    assert [ours.score(query, [document])[0] for query, document in pairs] == pytest.approx(theirs, abs=1e-4)
