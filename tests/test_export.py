"""What is shipped scores as it did in evaluation, in stock transformers and sentence-transformers."""

import shutil
from unittest.mock import patch

from engine import cli
from engine.errors import UserError
from engine.models import export
from engine.rerank import Reranker

import pytest
import reference
import rig
import tiny
import torch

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
