"""An export's ONNX graphs score as the checkpoint does, and the commands in its card serve it so."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import urllib.request
from unittest.mock import patch

from engine import cli
from engine.embed import Embedder
from engine.rerank import Reranker
from engine.rerank import export as reranking
from engine.retrieval import probe
from engine.retrieval.groups import Group, Item
from engine.serving import exported, onnx, tei

import families
import numpy as np
import pytest
import rig
import tiny
import torch
import transformers
from markdown_it import MarkdownIt
from tokenizers import processors
from transformers import AutoTokenizer

QUERY = "a cat"
DOCUMENTS = ["the red cat", "a dog eats the big green fish " * 5, "fish"]


def export(checkpoint, out, *flags):
    cli.main(["export", str(checkpoint), "--out", str(out), *map(str, flags)])
    return out


def reranker(base, folder, adapted=True, **flags):
    """A checkpoint that needs no run."""
    if adapted:
        tiny.save_adapter(base, folder)
    else:
        shutil.copytree(base, folder)
    Reranker(folder, **flags).spec.save(folder)
    return folder


def commands(folder, server):
    """The shell blocks under a server's heading in the card."""
    found = []
    heading = None
    tokens = MarkdownIt().parse((folder / "README.md").read_text())
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[at + 1].content
        elif token.type == "fence" and heading == server:
            found.append(token.content)
    return found


def words(command):
    return shlex.split(command.replace("\\\n", " "))


def after(flag, command):
    return words(command)[words(command).index(flag) + 1]


def request(ask):
    return json.loads(after("-d", ask))


def run_graph(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    (output,) = session.get_outputs()
    return output.name, session.run(None, {own.name: inputs[own.name] for own in session.get_inputs()})[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_graphs_give_a_rerankers_scores_for_padded_batches(kind, model, rows, tmp_path):
    checkpoint = reranker(model(kind), tmp_path / "checkpoint")
    out = export(checkpoint, tmp_path / "out", "--onnx", "--classifier", "--data", rows[1])
    expected = Reranker(checkpoint).score(QUERY, DOCUMENTS)
    tokenizer = AutoTokenizer.from_pretrained(out)
    options = {"padding": True, "return_tensors": "np"}
    if kind == "llama":
        turns = [[{"role": "query", "content": QUERY}, {"role": "document", "content": doc}] for doc in DOCUMENTS]
        inputs = tokenizer.apply_chat_template(turns, return_dict=True, **options)
    else:
        inputs = tokenizer([QUERY] * len(DOCUMENTS), DOCUMENTS, **options)

    name, logits = run_graph(out / "onnx/model.onnx", inputs)
    assert name == "logits"
    assert logits[:, 0] == pytest.approx(expected, abs=1e-4)
    _, rounded = run_graph(out / "onnx/model_qint8.onnx", inputs)
    assert 0 < np.abs(rounded - logits).max() < 0.25 * max(1, np.abs(logits).max())
    assert sorted(path.name for path in (out / "onnx").iterdir()) == ["model.onnx", "model_qint8.onnx"]
    assert b"site-packages" not in (out / "onnx/model.onnx").read_bytes()
    qualities = re.findall(r"\| (?:PyTorch|onnx/model.onnx) .*\| (\S+) +\|\n", (out / "README.md").read_text())
    assert len(qualities) == 2 and qualities[0] == qualities[1]


def embedder(base, folder, pooling="mean", dense=False, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    backbone = modules.Transformer(str(base))
    width = backbone.get_embedding_dimension()
    layers = [modules.Dense(width, 8)] if dense else []
    chain = [backbone, modules.Pooling(width, pooling), *layers, modules.Normalize()]
    SentenceTransformer(modules=chain, device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


@pytest.mark.slow
def test_an_embedders_graph_gives_hidden_states_and_large_weights_lie_beside_it(model, tmp_path):
    checkpoint = embedder(model("bert-bare"), tmp_path / "checkpoint", dense=True, prompts={"query": "blue "})
    with patch.object(onnx, "_LARGEST_FILE", 0):
        out = export(checkpoint, tmp_path / "out", "--onnx")
    inputs = AutoTokenizer.from_pretrained(out)(DOCUMENTS, padding=True, return_tensors="pt")
    name, states = run_graph(out / "onnx/model.onnx", {key: value.numpy() for key, value in inputs.items()})
    expected = transformers.AutoModel.from_pretrained(checkpoint)(**inputs).last_hidden_state
    real = inputs["attention_mask"].bool()
    assert name == "last_hidden_state"
    torch.testing.assert_close(torch.tensor(states)[real], expected[real], atol=1e-4, rtol=0)
    assert (out / "onnx/model.onnx_data").exists()


def test_a_wrong_graph_writes_nothing_and_a_poor_int8_one_is_left_out(model, tmp_path, capsys):
    checkpoint = reranker(model("bert"), tmp_path / "checkpoint")

    @contextlib.contextmanager
    def graphs_off_by(errors):
        loaded = []

        def write(graph, folder):
            loaded.append(graph)
            (folder / "onnx").mkdir()
            for name in errors:
                (folder / "onnx" / name).touch()

        def session(path):
            return lambda inputs: loaded[0].run(inputs) + errors[path.name]

        with patch.object(onnx, "_write_graphs", write), patch.object(onnx, "_session", session):
            yield

    with graphs_off_by({"model.onnx": 0.05, "model_qint8.onnx": 0}), pytest.raises(SystemExit):
        export(checkpoint, tmp_path / "out", "--onnx")
    assert "ONNX graph differs from the checkpoint by 0.05" in capsys.readouterr().err
    with graphs_off_by({"model.onnx": 0.02, "model_qint8.onnx": 0}), pytest.raises(SystemExit):
        export(checkpoint, tmp_path / "out", "--onnx", "--precision", "fp16")
    assert "ONNX graph differs from the checkpoint by 0.02" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    scores = np.concatenate(reranking.job(checkpoint, for_onnx=probe.candidates(())).probe.expected)
    with graphs_off_by({"model.onnx": 0, "model_qint8.onnx": 0.3 * float(np.ptp(scores))}):
        export(checkpoint, tmp_path / "out", "--onnx")
    assert [path.name for path in (tmp_path / "out/onnx").iterdir()] == ["model.onnx"]
    assert "does not bear int8" in capsys.readouterr().out


def test_onnx_is_refused_with_the_way_out(model, adapter, tmp_path, capsys):
    yes_no = reranker(model("llama"), tmp_path / "checkpoint")
    for checkpoint, advice in ((yes_no, "give --classifier too"), (adapter("llama"), "serve a chat model with")):
        with pytest.raises(SystemExit):
            export(checkpoint, tmp_path / "out", "--onnx")
        assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("frame", "template", "needs_the_request"),
    [
        ("[CLS] $A", "[CLS]" + tiny.TEMPLATE, False),
        ("[CLS] $A", tiny.TEMPLATE, True),
        ("[CLS] $A [SEP]", "[CLS]" + tiny.TEMPLATE, True),
        ("$A", "{instruction} {{ 7 * 7 }} " + tiny.TEMPLATE, False),
    ],
)
def test_vllm_is_given_the_ids_that_were_trained(frame, template, needs_the_request, model, tmp_path):
    """vLLM renders its --chat-template, and calls the tokenizer with special tokens unless the request says not to."""
    base = shutil.copytree(model("llama"), tmp_path / "base")
    tokenizer = tiny.tokenizer("llama")
    added = [("[CLS]", 1), ("[SEP]", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=frame, special_tokens=added)
    tokenizer.save_pretrained(base)
    checkpoint = reranker(base, tmp_path / "checkpoint", template=template)
    out = export(checkpoint, tmp_path / "out")

    start, ask = commands(out, "vLLM")
    body = request(ask)
    assert ("add_special_tokens" in body) == needs_the_request
    tokenizer = AutoTokenizer.from_pretrained(out)
    turns = [{"role": "query", "content": QUERY}, {"role": "document", "content": DOCUMENTS[0]}]
    text = tokenizer.apply_chat_template(
        turns, chat_template=(out / after("--chat-template", start)).read_text(), tokenize=False
    )
    ours, _ = Reranker(checkpoint).builder.tokens(Group(Item(QUERY), [], []), [Item(DOCUMENTS[0])])
    assert tokenizer(text, add_special_tokens=body.get("add_special_tokens", True)).input_ids == ours.ids.tolist()
    head = {"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax"}
    assert json.loads(after("--hf-overrides", start)) == head


def test_text_embeddings_inference_finds_the_settings_that_it_reads(model, tmp_path):
    base = shutil.copytree(model("modernbert"), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config.pop("global_attn_every_n_layers", None)
    config["rope_parameters"]["full_attention"]["rope_theta"] = 500.0
    config["rope_parameters"]["sliding_attention"]["rope_theta"] = 70.0
    (base / "config.json").write_text(json.dumps(config))
    checkpoint = reranker(base, tmp_path / "checkpoint", max_length=100)
    out = export(checkpoint, tmp_path / "out")

    wanted = {"global_rope_theta": 500, "local_rope_theta": 70, "global_attn_every_n_layers": 2}
    assert json.loads((out / "config.json").read_text()).items() >= wanted.items()
    assert json.loads((out / "sentence_bert_config.json").read_text())["max_seq_length"] == 100
    expected = Reranker(checkpoint).score(QUERY, DOCUMENTS)
    assert Reranker(out).score(QUERY, DOCUMENTS) == pytest.approx(expected, abs=1e-5)


def test_text_embeddings_inference_gets_gemmas_rotary_bases_flat_and_transformers_reads_them_alike(tmp_path):
    rope = {
        "full_attention": {"rope_type": "default", "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    }
    base = families.save("gemma3_text", tmp_path / "base", rope_parameters=rope)
    (base / "chat_template.jinja").unlink()
    out = export(embedder(base, tmp_path / "checkpoint"), tmp_path / "out")
    config = json.loads((out / "config.json").read_text())
    assert "rope_parameters" not in config
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (500, 70)
    assert transformers.AutoConfig.from_pretrained(out).rope_parameters == rope


def test_an_export_is_checked_after_its_last_file_is_written(model, tmp_path, capsys):
    checkpoint = reranker(model("modernbert"), tmp_path / "checkpoint")
    wrong = {"global_rope_theta": 2.0, "local_rope_theta": 2.0}
    with patch.object(tei, "_older_settings", lambda config: wrong), pytest.raises(SystemExit):
        export(checkpoint, tmp_path / "out")
    assert "differs from the checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize(("precision", "dtype", "gguf"), [("fp32", "float32", "f32"), ("bf16", "bfloat16", "bf16")])
def test_no_server_is_left_to_choose_fewer_bits(precision, dtype, gguf, model, tmp_path):
    out = export(reranker(model("roberta"), tmp_path / "checkpoint"), tmp_path / "out", "--precision", precision)
    assert after("--dtype", commands(out, "vLLM")[0]) == dtype
    assert after("--dtype", commands(out, "text-embeddings-inference")[0]) == "float32"
    assert after("--outtype", commands(out, "llama.cpp")[0]) == gguf


def served_by(folder):
    return [name for name in ("vLLM", "text-embeddings-inference", "llama.cpp") if commands(folder, name)]


@pytest.mark.parametrize(
    ("kind", "flags", "servers"),
    [
        ("bert", [], ["vLLM", "text-embeddings-inference"]),
        ("modernbert", [], ["vLLM", "text-embeddings-inference"]),
        ("modernbert-mean", [], ["vLLM", "text-embeddings-inference", "llama.cpp"]),
        ("qwen3", [], ["vLLM", "llama.cpp"]),
        ("qwen3", ["--classifier"], ["vLLM"]),
        ("gemma2", [], []),
    ],
)
def test_a_card_has_no_command_for_a_server_that_would_score_otherwise(kind, flags, servers, model, tmp_path):
    assert served_by(export(reranker(model(kind), tmp_path / "checkpoint"), tmp_path / "out", *flags)) == servers


def test_an_embedders_prompts_stay_text_and_its_dense_layer_is_not_dropped(model, tmp_path):
    prompt = "it's ``` $(date) \"\n"
    plain = export(embedder(model("bert-bare"), tmp_path / "plain", prompts={"query": prompt}), tmp_path / "out")
    for server, field in (("vLLM", "input"), ("text-embeddings-inference", "inputs"), ("llama.cpp", "input")):
        _, ask = commands(plain, server)
        assert request(ask)[field] == [prompt + exported.QUERY, exported.DOCUMENTS[0]]
    dense = export(embedder(model("bert-bare"), tmp_path / "dense", dense=True), tmp_path / "other")
    assert served_by(dense) == ["vLLM"]


def test_a_chat_models_command_names_the_end_of_turn_that_was_trained(adapter, tmp_path):
    checkpoint = shutil.copytree(adapter("llama"), tmp_path / "checkpoint")
    (checkpoint / "chat_template.jinja").write_text(tiny.CHAT.replace("<|im_end|>", "<ve>"))
    start, _ = commands(export(checkpoint, tmp_path / "out"), "llama.cpp")
    assert after("--override-kv", start) == f"tokenizer.ggml.eot_token_id=int:{tiny.SPECIAL.index('<ve>')}"


with_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-server") and os.environ.get("LLAMA_CPP")),
    reason="needs llama-server on the path, and a checkout of llama.cpp in LLAMA_CPP",
)


def ask_llama_cpp(folder, **changes):
    """Run the card's commands as they stand, but on a free port, and return the answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start, ask = (command.replace("8080", str(port)) for command in commands(folder, "llama.cpp"))
    body = after("-d", ask)
    ask = ask.replace(shlex.quote(body), shlex.quote(json.dumps(json.loads(body) | changes)))
    log = folder.parent / "log"

    def is_up():
        assert server.poll() is None, log.read_text()[-3000:]
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    paths = os.environ.get("PYTHONPATH", "")
    with rig.process("bash", "-ec", start, log=log, cwd=folder, PYTHONPATH=paths, LLAMA_ARG_THREADS=1) as server:
        rig.wait_for(is_up, 300)
        return json.loads(subprocess.run(["bash", "-c", ask], capture_output=True, check=True, timeout=120).stdout)


def with_a_real_vocabulary(family, tokenizer_of, folder):
    """A small random model, since llama.cpp converts only the tokenizers that it knows."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.1
    torch.manual_seed(0)
    if family == "qwen3":
        sizes |= {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": len(tokenizer), "tie_word_embeddings": True}
        made = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes))
    else:
        settings, _ = transformers.PreTrainedConfig.get_config_dict(tokenizer_of)
        config = transformers.AutoConfig.for_model(**settings | sizes, num_labels=1)
        made = transformers.AutoModelForSequenceClassification.from_config(config)
    for name, parameter in made.named_parameters():
        if name.endswith(("classifier.weight", "out_proj.weight")):
            parameter.data *= 5
    made.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@with_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tokenizer"),
    [
        ("qwen3", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("modernbert", "answerdotai/ModernBERT-base"),
        ("roberta", "FacebookAI/roberta-base"),
        ("xlm-roberta", "FacebookAI/xlm-roberta-base"),
    ],
)
def test_llama_cpp_gives_a_rerankers_scores(family, tokenizer, tmp_path):
    base = with_a_real_vocabulary(family, tokenizer, tmp_path / "base")
    flags = {"instruction": "Find the 'bees'."} if family == "qwen3" else {}
    checkpoint = reranker(base, tmp_path / "checkpoint", adapted=False, max_length=512, **flags)
    documents = [*exported.DOCUMENTS, "A worker bee visits hundreds of flowers a day. " * 20 + "It rests."]
    answer = ask_llama_cpp(export(checkpoint, tmp_path / "out"), documents=documents)
    found = torch.tensor([own["relevance_score"] for own in sorted(answer["results"], key=lambda own: own["index"])])
    expected = torch.tensor(Reranker(checkpoint).score(exported.QUERY, documents))
    found = found.logit() if family == "qwen3" else found
    assert (found - expected).abs().max() < 0.05 * (expected.max() - expected.min())


@with_llama_cpp
@pytest.mark.slow
def test_llama_cpp_gives_an_embedders_vectors(tmp_path):
    ours = Embedder("sentence-transformers/all-MiniLM-L6-v2")
    answer = ask_llama_cpp(export(ours.source.name, tmp_path / "out"))
    expected = ours.encode([exported.QUERY, exported.DOCUMENTS[0]])
    difference = np.abs(np.array([own["embedding"] for own in answer["data"]]) - expected).max()
    assert difference < 2e-3


@with_llama_cpp
@pytest.mark.slow
def test_llama_cpp_gives_a_chat_models_answer(tmp_path):
    out = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out")
    rows = tiny.write(tmp_path / "rows.jsonl", [{"question": exported.QUERY}])
    cli.main(["predict", str(out), "--data", str(rows), "--out", str(tmp_path / "ours"), "--max-new-tokens", "16"])
    (choice,) = ask_llama_cpp(out, max_tokens=16)["choices"]
    assert choice["message"]["content"] == json.loads((tmp_path / "ours").read_text())["answer"]


def test_plain_pairs_are_checked_against_each_others_documents(tmp_path):
    pairs = [{"query": query, "pos": [document]} for query, document in zip("abc", DOCUMENTS, strict=True)]
    found = probe.candidates([str(tiny.write(tmp_path / "pairs.jsonl", pairs))])
    assert [(group.docs[0].text, group.labels) for group in found] == [(text, [1, 0, 0]) for text in DOCUMENTS]


def test_a_run_folder_is_pointed_to_its_checkpoints(tmp_path, capsys):
    (tmp_path / "run/last").mkdir(parents=True)
    with pytest.raises(SystemExit):
        export(tmp_path / "run", tmp_path / "out", "--onnx")
    assert f"such as {tmp_path / 'run/last'}" in capsys.readouterr().err
