"""Each family of vision-language models against its stock processor and its stock forward."""

import functools
import json
import shutil

from engine import cli, models
from engine.data import pictures
from engine.errors import UserError
from engine.rerank import Reranker, vision
from engine.rerank.vision.parts import Vision, choose_parts
from engine.retrieval.groups import Group, Item

import numpy as np
import pytest
import reference
import rig
import tiny
import tiny_vision
import torch
from PIL import Image
from tiny_vision import KINDS, TEMPLATE

from tests.rerank.test_vision import MIXES, SHORT, SHOWN

# Too large for the budget, too small for the processor, and no multiple of any patch.
SIZES = [(90, 57), (12, 9), (21, 43)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for at, size in enumerate(SIZES):
        noise = np.random.default_rng(at).integers(0, 255, (*size, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{at}.png")
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def made(kind):
        tiny_vision.save(kind, folder := tmp_path_factory.mktemp(kind))
        return folder

    return made


def located(item, folder):
    return item | {"image": str(folder / item["image"])} if isinstance(item, dict) else item


def as_item(item, folder):
    if isinstance(item, str):
        return Item(item)
    return Item(item.get("text", ""), (pictures.describe(str(folder / item["image"])),))


def test_every_family_is_tested():
    tested = {kind.removesuffix("-small") for kind in (*KINDS, *tiny_vision.EXPERTS, *tiny.VISION)}
    assert tested == set(vision.FAMILIES)


@pytest.mark.parametrize("kind", KINDS + tiny_vision.EXPERTS)
def test_ids_and_scores_are_the_stock_ones(kind, base, folder):
    budget, settings = tiny_vision.budget(kind)
    encode = tiny_vision.stock_encoder(base(kind), folder, **settings)
    score = tiny_vision.stock_scorer(tiny.stock(base(kind)), base(kind), folder, **settings)
    documents = SHOWN["pos"] + SHOWN["neg"]
    with torch.no_grad():
        expected = [score(SHOWN["query"], document).item() for document in documents]
    assert len(set(expected)) == len(documents)

    for fast in (True, False):
        reranker = Reranker(base(kind), scorer="vision", template=TEMPLATE, image_tokens=budget, fast=fast)
        assert (reranker.scorer.frozen is not None) == fast
        found = reranker.score(located(SHOWN["query"], folder), [located(each, folder) for each in documents])
        assert found == pytest.approx(expected, abs=1e-4)

    family = reranker.builder.family
    group = Group(as_item(SHOWN["query"], folder), [], [])
    for document in documents:
        ids = reranker.builder.tokens(group, [as_item(document, folder)])[0].ids
        assert (
            np.where(ids < 0, family.token, ids).tolist() == encode(SHOWN["query"], document)["input_ids"][0].tolist()
        )
    if kind != "smolvlm":  # whose marks for rows and columns are many tokens in the tiny vocabulary
        for size in [*SIZES, (1, 200), (200, 1), (3000, 2000)]:
            assert len(family.placeholder_ids(*size)) <= family.longest


def trains_with_a_frozen_tower(name):
    in_tower = any(word in name for word in ("vision_tower", "vision_model", "visual"))
    return "merger" in name or not in_tower


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_at_stage_3_with_pictures_on_one_rank_on_the_other_and_on_neither(kind, base, folder, tmp_path):
    budget, settings = tiny_vision.budget(kind)
    cases = [("first", "full"), ("second", "frozen"), ("neither", "full")]
    if kind == "qwen3_vl":  # the filler has to reach the deepstack mergers both ways
        cases += [("first", "frozen"), ("second", "full")]
    many = []
    for at, (mix, tower) in enumerate(cases):
        data = tiny.write(folder / f"{mix}.jsonl", MIXES[mix])
        options = {"model": base(kind), "scorer": "vision", "template": TEMPLATE, "image_tokens": budget}
        options |= {"train": data, "dev": data, "out": tmp_path / f"run-{at}"}
        options |= {"zero": 3, "full": True, "tower": tower, "grad_checkpoint": at % 2 == 1}
        many.append(rig.GRADIENTS | options)

    for (mix, tower), outcome in zip(cases, rig.launch(2, *many), strict=True):
        stock = reference.trainable(base(kind))
        score = tiny_vision.stock_scorer(stock, base(kind), folder, **settings)
        gradients = reference.gradients(stock, reference.ranking_loss(score, MIXES[mix]))
        expected = {
            name: gradient
            for name, gradient in gradients.items()
            if "audio" not in name and (tower == "full" or trains_with_a_frozen_tower(name))
        }
        rig.assert_close(rig.gradients(outcome.out), expected, 1e-4, (mix, tower))
        assert rig.history(outcome.out)[0]["dev/AP"] == pytest.approx(
            reference.mean_average_precision(score, MIXES[mix])
        )


@pytest.mark.slow
def test_an_adapter_and_its_export_score_as_in_stock_transformers(base, folder, tmp_path):
    data = tiny.write(folder / "rows.jsonl", [SHOWN, SHORT])
    many = []
    for at, kind in enumerate(KINDS):
        options = {"model": base(kind), "template": TEMPLATE, "image_tokens": tiny_vision.budget(kind)[0]}
        options |= {"scorer": "vision"}
        options |= {"train": data, "out": tmp_path / kind, "zero": 3, "max_steps": 1, "lr": 0.05, "warmup_steps": 0}
        many.append(options | ({"tower": "lora"} if at % 2 else {"projector": "full"}))

    query, document = SHOWN["query"], SHOWN["pos"][0]
    for kind, outcome in zip(KINDS, rig.launch(2, *many), strict=True):
        settings = tiny_vision.budget(kind)[1]
        saved, export = outcome.out / "last", tmp_path / f"{kind}-export"
        trained, untrained = (
            tiny_vision.stock_scorer(tiny.stock(base(kind), adapter), base(kind), folder, **settings)(query, document)
            for adapter in (saved, None)
        )
        assert abs(trained - untrained) > 1e-3, kind
        assert not any("audio" in name for name in rig.tensors(saved))

        cli.main(["export", str(saved), "--out", str(export)])
        found = [
            Reranker(model).score(located(query, folder), [located(document, folder)])[0] for model in (saved, export)
        ]
        # With no settings given: the export's own processor has to bring them.
        found.append(tiny_vision.stock_scorer(tiny.stock(export), export, folder)(query, document).item())
        assert found == pytest.approx([trained.item()] * 3, abs=1e-4), kind


def test_what_a_family_cannot_do_is_refused_with_the_cause(base, tmp_path):
    for kind, cause in (("gemma3", "takes 4 for every picture"), ("gemma4", "needs 70 or more")):
        with pytest.raises(UserError, match=cause):
            Reranker(base(kind), scorer="vision", image_tokens=3)

    gemma = Reranker(base("gemma3"), scorer="vision")
    model, family = models.base(gemma.scorer.model), gemma.builder.family
    assert family.projector in choose_parts(model, family, Vision(), full=False).frozen
    with pytest.raises(UserError, match="projector has no linear layer"):
        choose_parts(model, family, Vision(projector="lora"), full=False)

    other = shutil.copytree(base("qwen3_vl"), tmp_path / "other")
    (other / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="has no image processor"):
        Reranker(other)

    config = json.loads((base("gemma3") / "config.json").read_bytes())
    (other / "config.json").write_text(json.dumps(config | {"model_type": "paligemma"}))
    with pytest.raises(UserError, match="paligemma.*pictures work with gemma3"):
        Reranker(other, scorer="vision")
