"""Any mix of text and pictures: the reference's gradients, no hang, and a tower that sees each picture once."""

import contextlib
import gc
import os
import shutil
import threading
from unittest.mock import patch

from engine import cli
from engine.data import pictures
from engine.errors import UserError
from engine.rerank import Reranker
from engine.rerank.vision import loader, tower

import numpy as np
import pytest
import reference
import rig
import tiny
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

TEMPLATE = "<|im_start|>Query:{query}\nDocument:{document}<|im_end|>\n"
MARKS = {
    "idefics3": "<fake_token_around_image><global-img>{}<fake_token_around_image>",
    "llava": "{}",
    "qwen2_vl": "<vs>{}<ve>",
}
# Rank 0 is dealt the dearer row.
LONG, SHORT = ({"query": "cat", "pos": ["red " * count], "neg": ["dog"]} for count in (70, 2))
SHOWN = {
    "query": {"text": "a", "image": "0.png"},
    "pos": [{"image": "1.png"}],
    "neg": ["dog", {"text": "sun", "image": "2.png"}],
}
MIXES = {
    "first": [SHOWN, SHORT],
    "second": [LONG, {"query": "cat", "pos": [{"image": "1.png"}], "neg": ["a"]}],
    "neither": [LONG, SHORT],
}


@pytest.fixture
def folder(tmp_path):
    for at, size in enumerate([(32, 32), (32, 48), (48, 32)]):
        Image.fromarray(np.random.default_rng(at).integers(0, 255, (*size, 3), dtype=np.uint8)).save(
            tmp_path / f"{at}.png"
        )
    return tmp_path


def stock_scorer(model, base, folder):
    kind, tokenizer = model.config.model_type, AutoTokenizer.from_pretrained(base)
    options = {
        "idefics3": {"do_image_splitting": False, "size": {"longest_edge": 32}},
        "qwen2_vl": {"do_resize": False},
    }
    processor = AutoImageProcessor.from_pretrained(base, backend="pil")

    def score(*items):
        items = [item if isinstance(item, dict) else {"text": item} for item in items]
        images, texts = [Image.open(folder / item["image"]) for item in items if "image" in item], []
        for item in items:
            size = Image.open(folder / item["image"]).size if "image" in item else None
            count = size and {"idefics3": 4, "llava": 16, "qwen2_vl": size[0] * size[1] // 256}[kind]
            texts.append((MARKS[kind].format("<image>" * count) if size else "") + item.get("text", ""))
        inputs = dict(tokenizer(TEMPLATE.format(query=texts[0], document=texts[1]), return_tensors="pt"))
        if images:
            inputs |= processor(
                images=[images] if kind == "idefics3" else images, return_tensors="pt", **options.get(kind, {})
            )
            inputs |= {"mm_token_type_ids": (inputs["input_ids"] == 5).int()} if kind == "qwen2_vl" else {}
        logits = model(**inputs).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids("yes")] - logits[tokenizer.convert_tokens_to_ids("no")]

    return score


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "idefics3")) for kind in tiny.VISION]
)
def test_gradients_with_pictures_on_one_rank_on_the_other_and_on_neither(kind, model, folder):
    every = [(mix, frozen, stage) for mix in MIXES for frozen in (True, False) for stage in (2, 3)]
    cases = every if kind == "idefics3" else [("first", True, 3), ("second", False, 3), ("first", False, 2)]
    many = []
    for at, (mix, frozen, stage) in enumerate(cases):
        data = tiny.write(folder / f"{mix}.jsonl", MIXES[mix])
        options = {
            "model": model(kind),
            "train": data,
            "dev": data,
            "template": TEMPLATE,
            "zero": stage,
            "out": folder / f"run-{at}",
        }
        own = {
            "full": True,
            "tower": "frozen" if frozen else "full",
            "grad_checkpoint": at % 3 == 0,
            "micro_tokens": (40, 999)[at % 5 % 2],
        }
        many.append(rig.GRADIENTS | options | own | {"image_tokens": 16})
    for (mix, frozen, _), outcome in zip(cases, rig.launch(2, *many), strict=True):
        stock = reference.trainable(model(kind))
        score = stock_scorer(stock, model(kind), folder)
        expected = reference.gradients(stock, reference.ranking_loss(score, MIXES[mix]))
        kept = {
            name: g
            for name, g in expected.items()
            if not (frozen and ("vision_" in name or "visual" in name) and "merger" not in name)
        }
        rig.assert_close(rig.gradients(outcome.out), kept, 1e-4, (mix, frozen, outcome.out))
        assert rig.history(outcome.out)[0]["dev/AP"] == pytest.approx(
            reference.mean_average_precision(score, MIXES[mix])
        )


@pytest.mark.slow
def test_a_sparse_backward_pass_with_pictures_is_the_same_on_any_layout(model, folder):
    data = tiny.write(folder / "rows.jsonl", [*MIXES["first"], *MIXES["second"]])
    options = {"model": model("idefics3"), "train": data, "template": TEMPLATE, "image_tokens": 16, "full": True}
    options |= rig.GRADIENTS | {"tower": "full", "sparse_backward": True}
    (one,) = rig.launch(1, options | {"out": folder / "one"})
    (two,) = rig.launch(2, options | {"out": folder / "two", "zero": 3, "micro_tokens": 40})
    rig.assert_close(rig.gradients(two.out), rig.gradients(one.out), 1e-4)


@contextlib.contextmanager
def tower_runs():
    seen, run = [], tower.FrozenTower.run
    with patch.object(tower.FrozenTower, "run", lambda self, inputs: seen.append(1) or run(self, inputs)):
        yield seen


@contextlib.contextmanager
def cold_cache():
    with (
        patch.dict(os.environ, ZEROLOOP_CACHE=f"{os.environ['ZEROLOOP_CACHE']}/cold-{os.environ['MASTER_PORT']}"),
        tower_runs() as seen,
    ):
        yield seen


@pytest.mark.parametrize("kind", tiny.VISION)
def test_parts_have_their_own_modes_and_rates_and_all_is_in_every_checkpoint(kind, model, folder):
    data = tiny.write(folder / "rows.jsonl", [SHOWN, SHORT])
    base = {
        "model": model(kind),
        "train": data,
        "template": TEMPLATE,
        "zero": 3,
        "max_steps": 2,
        "save_every": 1,
        "keep": 0,
    }
    base["image_tokens"] = 16
    rates = {"lr": 0.01, "tower_lr": 0.02, "projector_lr": 0.03, "warmup_steps": 0, "eps": 1e-12}
    mixed, other = rig.launch(
        2,
        base | rates | {"out": folder / "mixed", "tower": "lora", "projector": "full", "grad_checkpoint": True},
        base | {"out": folder / "other", "language": "frozen", "lr": 0.05, "batch_size": 1},  # one step has no picture
    )
    before, after = (rig.tensors(mixed.out / f"checkpoint-{step}", "adapter*") for step in (0, 1))
    moved = {}
    for key in after:  # Adam's first step moves a weight by its rate
        part = (
            0.03
            if any(word in key for word in ("connector", "projector", "merger"))
            else 0.02
            if "vis" in key
            else 0.01
        )
        moved[part] = max(moved.get(part, 0), float((after[key] - before[key]).abs().max()))
    assert moved == pytest.approx({rate: rate for rate in (0.01, 0.02, 0.03)}, rel=1e-3)
    assert not any("layers" in key for key in rig.tensors(other.out / "last"))
    query, document = ({**item, "image": str(folder / item["image"])} for item in (SHOWN["query"], SHOWN["pos"][0]))
    for saved in (mixed.out / "checkpoint-1", other.out / "last"):
        stock, untrained = (
            stock_scorer(tiny.stock(model(kind), a), model(kind), folder)(query, document).item() for a in (saved, None)
        )
        assert (
            Reranker(saved).score(query, [document]) == pytest.approx([stock], abs=1e-4)
            and abs(stock - untrained) > 1e-3
        )
    assert "a gradient of zero" in other.output
    cli.main(["export", str(saved), "--out", str(folder / "export")])
    assert Reranker(folder / "export").score(query, [document]) == pytest.approx([stock], abs=1e-4)
    if kind == "idefics3":
        shown = AutoProcessor.from_pretrained(folder / "export")(text="<image>", images=[Image.open(document["image"])])
        assert list(shown["input_ids"][0]).count(5) == 4


def test_resume_is_exact_from_a_cold_cache_and_the_tower_sees_each_picture_once(model, folder):
    shutil.copy(folder / "1.png", folder / "copy.png")
    data = tiny.write(
        folder / "rows.jsonl",
        [SHOWN, SHORT, SHOWN | {"pos": [{"image": "copy.png"}]}, LONG | {"pos": ["a"]}, SHORT | {"query": "a"}],
    )
    base = {
        "model": model("idefics3"),
        "train": data,
        "dev": data,
        "zero": 3,
        "batch_size": 2,
        "epochs": 2,
        "dropout": 0.1,
        "listwise": 2,
    }
    whole, _, resumed = rig.launch(
        2,
        base | {"out": folder / "whole"},
        *(base | {"out": folder / "run"} | o for o in ({"stop_at": 2}, {"patches": cold_cache})),
    )
    rig.assert_same_run(resumed.out, whole.out)
    (counted,) = rig.launch(1, base | {"out": folder / "counted", "patches": cold_cache, "score_listwise": 2})
    assert len(counted.seen) == 3 and resumed.seen


def test_the_cache_keeps_its_bound(model, folder, monkeypatch):
    monkeypatch.setenv("ZEROLOOP_CACHE", str(folder))
    reranker = Reranker(model("idefics3"), image_cache_gb=2.5e-6)
    reranker.score("a", [{"image": str(folder / f"{at}.png")} for at in range(3)])
    reranker.scorer.frozen.wait_for_writes()
    assert 0 < sum(path.stat().st_size for path in (folder / "features").iterdir()) <= 2500


@contextlib.contextmanager
def threads_that_call(owner, name):
    threads, function = [], getattr(owner, name)

    def watched(*args, **kwargs):
        threads.append(threading.current_thread())
        return function(*args, **kwargs)

    with patch.object(owner, name, watched):
        yield threads


@pytest.mark.parametrize("fast", [True, False])
def test_the_main_thread_neither_decodes_pictures_nor_touches_the_cache(fast, model, folder, monkeypatch):
    monkeypatch.setenv("ZEROLOOP_CACHE", str(folder))
    reranker = Reranker(model("llava"), fast=fast)
    documents = [{"image": pictures.describe(str(folder / f"{at}.png")).path} for at in (0, 1, 2, 1)]
    with (
        threads_that_call(pictures, "load") as decoding,
        threads_that_call(tower, "save_file") as writing,
        threads_that_call(tower, "load_file") as reading,
    ):
        cold = reranker.score("a", documents)
        if fast:
            reranker.scorer.frozen.wait_for_writes()
            gc.collect()
            assert reranker.score("a", documents) == cold
    assert (len(decoding), len(writing), len(reading)) == ((3, 3, 3) if fast else (3, 0, 0))
    assert threading.main_thread() not in decoding + writing + reading


def test_pictures_beyond_the_room_for_reading_ahead_are_read_when_needed(model, folder, monkeypatch):
    reranker = Reranker(model("llava"), fast=False)
    documents = [{"image": str(folder / f"{at}.png")} for at in range(3)]
    expected = reranker.score("a", documents)
    gc.collect()
    monkeypatch.setattr(loader, "AHEAD_BYTES", 0)
    with threads_that_call(pictures, "load") as decoding:
        assert reranker.score("a", documents) == expected
    assert decoding == [threading.main_thread()] * 3


def test_our_part_of_a_step_reads_no_value_back_from_the_device(model, folder):
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
    reranker = Reranker(model("llava"))
    scorer = reranker.scorer
    with patch.object(scorer, "_image_inputs", wraps=scorer._image_inputs) as made:
        reranker.score("a", [{"image": str(folder / f"{at}.png")} for at in range(3)])
    ids, shown, starts = made.call_args.args
    images = scorer.to("meta")._image_inputs(ids.to("meta"), [each.to("meta") for each in shown], starts.to("meta"))
    assert images.embeddings.shape == (*ids.shape, 16)


def test_picture_tokens_are_resized_or_refused_never_cut(model, folder):
    Image.new("RGB", (900, 300)).save(folder / "large.png")
    large = {"text": "<image> cat " * 99, "image": str(folder / "large.png")}
    for kind, budget, count in (("qwen2_vl", 12, 12), ("idefics3", 1, 1), ("idefics3", 20, 12)):
        reranker = Reranker(model(kind), template=TEMPLATE, image_tokens=budget, max_length=70)
        with patch.object(reranker.builder.packer, "collate", wraps=reranker.builder.packer.collate) as collate:
            reranker.score("a", [large])
        ids = collate.call_args.args[0][0].ids
        assert (len(ids), (ids < 0).sum(), (ids == 5).sum()) == (70, count, 0)
    data = tiny.write(folder / "rows.jsonl", [SHORT, SHOWN])
    base = {"train": data, "out": folder / "run"}
    tight, blind = rig.launch(
        1,
        base | {"model": model("llava"), "template": TEMPLATE, "max_length": 40},
        base | {"model": model("bert")},
        ok=False,
    )
    assert tight.error.startswith(f"{data}:2: the template and pictures take") and blind.error.startswith(
        f"{data}:2: the row has a picture"
    )
    with pytest.raises(UserError, match="absent.png can't be used"):
        reranker.score("a", [{"image": "absent.png"}])


def test_pictures_as_people_have_them(tmp_path):
    palette, exif = Image.new("P", (4, 2), 0), Image.Exif()
    exif[0x0112] = 6
    palette.save(tmp_path / "clear.png", transparency=0)
    Image.new("L", (4, 2), 100).save(tmp_path / "grey.png")
    Image.fromarray(np.full((2, 4), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("CMYK", (4, 2), (0, 255, 255, 0)).save(tmp_path / "cmyk.jpg")
    Image.new("RGB", (2, 4), "blue").save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (4, 2), (0, 0, 0, 128)).save(tmp_path / "half.webp", lossless=True)
    colours = {
        "clear.png": [255] * 3,
        "grey.png": [100] * 3,
        "deep.png": [100] * 3,
        "cmyk.jpg": [255, 0, 0],
        "turned.jpg": [0, 0, 255],
        "half.webp": [127] * 3,
    }
    for name, colour in colours.items():
        image = pictures.load(str(tmp_path / name))
        assert image.size == (4, 2) and list(image.getpixel((0, 0))) == pytest.approx(colour, abs=2), name


def test_by_default_a_querys_picture_comes_first_and_once_and_its_words_after_the_document(model, folder):
    reranker = Reranker(model("llava"))
    query, *documents = ({"image": str(folder / f"{at}.png")} for at in range(3))
    with patch.object(reranker.scorer, "forward", wraps=reranker.scorer.forward) as forward:
        reranker.score(query | {"text": "red cat"}, documents)
    (ids,) = forward.call_args.kwargs["tokens"]["input_ids"]
    text = reranker.source.tokenizer.stock.decode(ids.masked_fill(ids < 0, 5)).replace("<image>" * 16, "#")
    assert text.startswith("<|im_start|>user\n#Document: #\nQuery: red cat\n") and text.count("#") == 3
