"""What is shipped scores as it did in evaluation, in stock transformers and sentence-transformers."""

import os
import shutil
from unittest.mock import patch

from engine import cli, files
from engine.checkpoint import store
from engine.errors import UserError
from engine.models import export, on_disk
from engine.rerank import Reranker
from engine.rerank import export as reranking

import families
import pytest
import reference
import rig
import tiny
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import save_file

DOCUMENTS = ["the red cat", "a dog eats {{ 7 * 7 }}", "fish"]
TEMPLATE = "<|im_start|>{{ raw }} {instruction}\nQuery: {query}\nDocument: {document}<|im_end|>\n"
RUNS = {
    "head named classifier": ("bert", {}),
    "two-layer head": ("xlm-roberta", {"lora_dora": True}),
    "head named score": ("llama", {"scorer": "cross-encoder"}),
    "tied": ("llama", {"template": TEMPLATE}),
    "untied, with other answers": ("qwen3", {"answers": ["Yes", "No"]}),
    "tied, with a hot embedding": ("llama", {"hot_modules": ["embed_tokens", "lora_*"]}),
    "full": ("bert", {"full": True}),
}


@pytest.fixture(scope="module")
def trained(model, rows, tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("runs"), {"train": rows[0], "lr": 0.03, "max_steps": 2, "zero": 3}
    many = [base | {"model": model(kind), "out": folder / name} | options for name, (kind, options) in RUNS.items()]
    chats = tiny.write(folder / "chats", tiny.chats(4))
    rig.launch(2, *many, base | {"recipe": "lora_sft", "model": model("llama"), "train": chats, "out": folder / "sft"})
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_every_loader_gives_the_same_scores(name, trained, tmp_path):
    from sentence_transformers import CrossEncoder

    expected = Reranker(trained / name / "best").score("a cat", DOCUMENTS)
    assert expected != pytest.approx(Reranker(trained / name / "first").score("a cat", DOCUMENTS), abs=1e-3)
    for form in ([], ["--classifier"]) if "tied" in name else ([],):
        out = tmp_path / "".join(["model", *form])
        cli.main(["export", str(trained / name / "best"), "--out", str(out), *form])
        torch.manual_seed(7)
        assert Reranker(out).score("a cat", DOCUMENTS) == pytest.approx(expected, abs=1e-5)
        assert CrossEncoder(str(out)).predict([("a cat", doc) for doc in DOCUMENTS]).tolist() == pytest.approx(
            expected, abs=1e-5
        )
        assert "stock tokenizer call" in (out / "README.md").read_text()
        assert not form or type(tiny.stock(out)).__name__.endswith("ForSequenceClassification")
    if RUNS[name][0] in tiny.ENCODERS:
        score = reference.scorer(tiny.stock(out), out)
        assert [score("a cat", doc).item() for doc in DOCUMENTS] == pytest.approx(expected, abs=1e-5)


def test_a_chat_model_is_merged(trained, model, tmp_path):
    cli.main(["export", str(trained / "sft/best"), "--out", str(tmp_path / "out")])
    ids = torch.arange(20, 30)[None]
    torch.testing.assert_close(
        tiny.stock(tmp_path / "out")(ids).logits,
        tiny.stock(model("llama"), trained / "sft/best")(ids).logits,
        atol=1e-5,
        rtol=0,
    )
    assert (tmp_path / "out/chat_template.jinja").read_text() == tiny.CHAT


def test_bf16_reports_its_error_and_a_wrong_merge_writes_nothing(trained, tmp_path, capsys):
    command = ["export", str(trained / "tied/best"), "--out"]
    cli.main([*command, str(tmp_path / "half"), "--precision", "bf16"])
    assert "Reloaded in bf16, its outputs are within" in capsys.readouterr().out
    with patch.object(export, "merge", lambda model: model.unload()), pytest.raises(SystemExit):
        cli.main([*command, str(tmp_path / "wrong")])
    with pytest.raises(SystemExit):
        cli.main([*command, str(tmp_path / "half")])
    assert "differs from the checkpoint" in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == [
        "half"
    ]


def test_a_base_that_has_moved_or_changed_and_an_instruction_that_all_rows_have(model, tmp_path, capsys):
    base = shutil.copytree(model("gpt2"), tmp_path / "base")
    data = tiny.write(tmp_path / "rows", [row | {"prompt": "Find the cat"} for row in tiny.groups(3)])
    (run,) = rig.launch(1, {"model": base, "train": data, "out": tmp_path / "run"})
    expected = Reranker(run.out / "best").score("a cat", DOCUMENTS, instruction="Find the cat")
    command, moved = ["export", str(run.out / "best"), "--out", str(tmp_path / "out")], base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="say where it is with --base"):
        Reranker(run.out / "best")
    shutil.copytree(model("gpt2", seed=1), base)
    with pytest.raises(SystemExit):
        cli.main(command)
    assert "differs from the base model" in capsys.readouterr().err
    cli.main([*command, "--base", str(moved)])
    assert Reranker(tmp_path / "out").score("a cat", DOCUMENTS) == pytest.approx(expected, abs=1e-5)
    assert "batch_size=1" in (tmp_path / "out/README.md").read_text()


def checkpoint(base, folder, settings=None, beside=None, metrics=None, step=2, **flags):
    """A checkpoint of a reranker that needs no run."""
    tiny.save_adapter(base, folder, target_modules=r".*(layers|layer)\.\d+\..*(up_proj|query)")
    Reranker(folder, **flags).spec.save(folder)
    if beside:
        save_file(beside, folder / "beside.safetensors")
    store.seal(folder, {"step": step, "metrics": metrics or {"dev/AP": 0.691}, "settings": settings or {}})
    return folder


def export_to(out, folder, *flags):
    cli.main(["export", str(folder), "--out", str(out), *flags])
    return (out / "README.md").read_text()


def test_a_checkpoint_from_before_the_first_update_is_not_passed_off_as_trained(model, tmp_path, capsys):
    assert "for 2 steps" in export_to(tmp_path / "trained", checkpoint(model("bert"), tmp_path / "last"))
    assert "first update" not in capsys.readouterr().out
    folder = checkpoint(model("bert"), tmp_path / "best", step=0)
    capsys.readouterr()
    assert "none of its steps" in export_to(tmp_path / "untrained", folder)
    assert "first update" in capsys.readouterr().out

    with pytest.raises(SystemExit):
        export_to(tmp_path / "mistyped", tmp_path / "bets")
    assert f"name one such as {folder}" in capsys.readouterr().err


def test_what_trained_beside_the_model_is_carried_and_no_metric_is_claimed(model, tmp_path, capsys):
    assert "0.6910" in export_to(tmp_path / "plain", checkpoint(model("bert"), tmp_path / "first"))
    assert "does not apply" not in capsys.readouterr().out
    folder = checkpoint(model("bert"), tmp_path / "second", beside={"gate.weight": torch.ones(2)})
    with pytest.raises(SystemExit):
        export_to(tmp_path / "out", folder)
    assert "give --allow-mismatch" in capsys.readouterr().err
    card = export_to(tmp_path / "out", folder, "--allow-mismatch")
    for text in (card, capsys.readouterr().out):
        assert "does not apply `gate.weight`" in text
    assert "0.691" not in card
    assert rig.tensors(tmp_path / "out", "beside")["gate.weight"].tolist() == [1, 1]
    for path in (folder, tmp_path / "out"):
        with pytest.raises(UserError, match="trained beside the model"):
            Reranker(path)
        Reranker(path, allow_mismatch=True)
        assert "`gate.weight` trained beside the model" in capsys.readouterr().out


def test_users_text_stays_text_in_the_card(model, tmp_path):
    hostile = "x: [1\n---\n# <script>*a*</script> ``` [b](c) `"
    folder = checkpoint(model("llama"), tmp_path / "run", {"model": hostile}, None, {hostile: 0.5}, instruction=hostile)
    export_to(tmp_path / "out", folder)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {"base_model": hostile, "library_name": "transformers", "tags": ["zeroloop"]}
    blocks = MarkdownIt().parse(card.text)
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline"}
    assert [block.tag for block in blocks if block.type == "heading_open"] == ["h1", "h2", "h3", "h3", "h3"]
    assert [block.content for block in blocks if block.type == "fence" and block.info != "sh"] == [hostile + "\n"]
    assert not any("script" in block.content for block in blocks if block.info == "sh")


def test_two_exports_at_once_a_symlink_and_the_umask(model, tmp_path):
    folder = checkpoint(model("bert"), tmp_path / "run")
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "disk")

    def overtaken():
        export_to(tmp_path / "out", folder, "--precision", "bf16")
        return reranking.job(str(folder))

    before = os.umask(0o027)
    try:
        with pytest.raises(UserError, match="not an empty folder"):
            export.export(overtaken, folder, tmp_path / "out")
    finally:
        os.umask(before)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["disk", "out", "run"]
    assert (tmp_path / "out").is_symlink()
    assert "Reloaded in bf16" in (tmp_path / "disk/README.md").read_text()
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "disk").iterdir()} == {0o640}


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantised_run_scores_on_its_base_and_its_export_says_how_far_it_is(kind, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = families.save("llama", tmp_path / "base", hidden_size=64, intermediate_size=64, initializer_range=0.1)
    folder = checkpoint(base, tmp_path / "run", {"quantize": kind})
    exact = Reranker(checkpoint(base, tmp_path / "exact")).score("a cat", DOCUMENTS)
    scores = Reranker(folder).score("a cat", DOCUMENTS)
    assert scores == Reranker(tmp_path / "exact", quantize=kind).score("a cat", DOCUMENTS)
    assert scores != pytest.approx(exact, abs=1e-3)
    assert "on its quantised base, as evaluated" in export_to(tmp_path / "out", folder)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert Reranker(tmp_path / "out").score("a cat", DOCUMENTS) == pytest.approx(
        scores, abs=1e-3 if kind == "nf4" else 0.1
    )


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_model_with_towers_is_exported_as_a_text_scorer(kind, tmp_path):
    base = families.save(kind, tmp_path / "base")
    expected = Reranker(base).score("a cat", DOCUMENTS)
    cli.main(["export", str(base), "--out", str(tmp_path / "whole"), "--classifier"])
    assert Reranker(tmp_path / "whole").score("a cat", DOCUMENTS) == pytest.approx(expected, abs=1e-4)
    export.export(lambda: reranking.job(str(base)), base, tmp_path / "out")
    assert Reranker(tmp_path / "out").score("a cat", DOCUMENTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["adapter_config.json", "zeroloop.json"])
@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_damaged_file_of_settings_is_named(name, content, adapter, tmp_path, capsys):
    folder = shutil.copytree(adapter("bert"), tmp_path / "adapter")
    (folder / name).write_text(content)
    with pytest.raises(SystemExit):
        export_to(tmp_path / "out", folder)
    assert name in capsys.readouterr().err


def test_the_first_format_gives_up_what_trained_beside_from_its_masters(model, tmp_path):
    folder = checkpoint(model("bert"), tmp_path / "run")
    (folder / store.MANIFEST).unlink()
    save_file({"master/gate.weight": torch.ones(2)}, folder / "optimizer.safetensors")
    with patch.object(store, "FORMAT", 1):
        store.seal(folder, {"step": 2})
    assert "does not apply `gate.weight`" in export_to(tmp_path / "out", folder, "--allow-mismatch")
    assert rig.tensors(tmp_path / "out", "beside")["gate.weight"].tolist() == [1, 1]


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("gpt2", {}), ("bert", {"use_dora": True})])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_larger_than_memory_is_exported_alike(kind, options, precision, model, tmp_path, monkeypatch, capsys):
    base = shutil.copytree(model(kind), tmp_path / "base")
    tiny.stock(base).bfloat16().save_pretrained(base)
    tiny.save_adapter(base, tmp_path / "adapter", **options)
    export_to(tmp_path / "in memory", tmp_path / "adapter", "--precision", precision)
    monkeypatch.setattr(on_disk, "host_memory", lambda: 0)
    monkeypatch.setattr(on_disk, "SHARD_BYTES", 8000)
    export_to(tmp_path / "on disk", tmp_path / "adapter", "--precision", precision)
    assert "too large for this host's memory" in capsys.readouterr().out
    assert len(list((tmp_path / "on disk").glob("*.safetensors"))) > 1
    rig.assert_close(rig.tensors(tmp_path / "on disk"), rig.tensors(tmp_path / "in memory"), 0)
    assert not list(files.cache_dir("export").iterdir())
