"""`zeroloop predict` gives what the run's evaluation counted, and what stock libraries give, row for row."""

import json
import os
import shutil
from pathlib import Path

from engine import cli
from engine.checkpoint import store
from engine.rerank import Reranker

import pytest
import reference
import rig
import tiny
import torch
from PIL import Image
from transformers import AutoTokenizer

from tests.stored.runs import FORMAT_1_FOLDER as STORED

CASES = rig.ROOT / "tests/cases/predict"
CLASSES = ("cat", "dog", "fish")


@pytest.fixture
def predict(tmp_path):
    """The lines for some rows: a file, a file's text under the name `file`, or records."""

    def run(checkpoint, data, *flags, file="rows.csv"):
        if isinstance(data, str):
            (tmp_path / file).write_text(data)
            data = tmp_path / file
        elif isinstance(data, list):
            data = tiny.write(tmp_path / "rows.jsonl", data)
        out = tmp_path / "out.jsonl"
        cli.main(["predict", str(checkpoint), "--data", str(data), "--out", str(out), *map(str, flags)])
        return lines(out)

    return run


@pytest.fixture
def refused(predict, capsys):
    def run(*args, **options):
        with pytest.raises(SystemExit):
            predict(*args, **options)
        return capsys.readouterr().err

    return run


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def evaluated(checkpoint):
    return store.read_manifest(checkpoint)["metrics"]


@pytest.mark.parametrize(("run", "base"), [("cross-encoder", "bert"), ("yes-no", "llama"), ("full", None)])
def test_a_rerankers_scores_give_the_metric_of_its_run(run, base, predict):
    best = STORED / "runs" / run / "best"
    rows = lines(STORED / "groups-dev.jsonl")
    found = predict(best, rows, *(["--base", STORED / base] if base else []))
    scores = {}
    for row, line in zip(rows, found, strict=True):
        for document, score in zip(row["pos"] + row["neg"], line["scores"], strict=True):
            scores[row["query"], document] = torch.tensor(score)
    assert reference.mean_average_precision(lambda *pair: scores[pair], rows) == pytest.approx(
        evaluated(best)["dev/AP"]
    )


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_pairs_keep_their_order_their_repeats_and_their_ids(kind, model, adapter, predict, tmp_path):
    checkpoint = shutil.copytree(adapter(kind), tmp_path / "adapter")
    Reranker(checkpoint, **({"template": tiny.TEMPLATE} if kind == "llama" else {})).spec.save(checkpoint)
    pairs = [("a cat", "the red cat"), ("a dog", "fish"), ("a cat", "a rock"), ("a cat", "the red cat")]
    score = reference.scorer(tiny.stock(model(kind), checkpoint), model(kind))
    expected = [pytest.approx(score(*pair).item(), abs=1e-5) for pair in pairs]

    table = "id,question,passage,label\n" + "".join(f"r{at},{q},{d},\n" for at, (q, d) in enumerate(pairs))
    assert predict(checkpoint, table) == [{"id": f"r{at}", "score": own} for at, own in enumerate(expected)]
    headless = "".join(f"{query}\t{document}\n" for query, document in pairs)
    assert [line["score"] for line in predict(checkpoint, headless, file="rows.tsv")] == expected
    listed = [{"query": "a cat", "docs": ["a rock", "the red cat"]}]
    assert predict(checkpoint, listed) == [{"scores": [expected[2], expected[0]]}]


def test_a_published_cross_encoder_is_known_by_its_one_label(model, predict):
    expected = reference.scorer(tiny.stock(model("bert")), model("bert"))("a cat", "fish").item()
    assert predict(model("bert"), [{"query": "a cat", "document": "fish"}]) == [
        {"score": pytest.approx(expected, abs=1e-5)}
    ]


def test_pictures_are_found_beside_the_file(model, predict, tmp_path):
    documents = [{"text": "a cat", "image": f"{colour}.png"} for colour in ("red", "blue")]
    for document in documents:
        Image.new("RGB", (32, 32), Path(document["image"]).stem).save(tmp_path / document["image"])
    found = predict(model("idefics3"), [{"query": "a dog", "docs": documents}], "--task", "rerank")
    located = [document | {"image": str(tmp_path / document["image"])} for document in documents]
    red, blue = Reranker(model("idefics3"), pictures=True).score("a dog", located)
    assert red != blue
    assert found == [{"scores": pytest.approx([red, blue], abs=1e-5)}]


def test_a_bad_row_stops_all_or_keeps_its_place(adapter, predict, refused, tmp_path):
    good = json.dumps({"query": "a cat", "document": "fish"})
    text = "\n".join(["{broken", good, json.dumps({"query": "", "document": "fish"}), good, '{"query": "a"}']) + "\n"
    assert "rows.jsonl:3: query is missing" in refused(adapter("bert"), text, file="rows.jsonl")
    assert not (tmp_path / "out.jsonl").exists()
    found = predict(adapter("bert"), text, "--skip-bad-rows", file="rows.jsonl")
    assert [list(line) for line in found] == [["error"], ["score"], ["error"], ["score"], ["error"]]
    assert "rows.jsonl:3" in found[2]["error"]

    assert "is one of the input files" in refused(adapter("bert"), good, file="out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == good
    assert "is for the task chat" in refused(adapter("bert"), good, "--max-new-tokens", 3, file="rows.jsonl")
    assert "name it .jsonl" in refused(adapter("bert"), good, "--out", tmp_path / "out.csv", file="rows.jsonl")


def test_a_bad_row_keeps_its_ids_and_lends_them_to_no_other(adapter, predict):
    rows = [{"id": 1, "query": "", "document": "fish"}, "{broken", {"id": 3, "query": "a cat", "document": "fish"}]
    text = "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in [*rows, "{", rows[0]])
    found = predict(adapter("bert"), text, "--skip-bad-rows", file="rows.jsonl")
    assert [(line.get("id"), "error" in line) for line in found] == [
        (1, True),
        (None, True),
        (3, False),
        (None, True),
        (1, True),
    ]


@pytest.fixture(scope="module")
def embedder(model, tmp_path_factory):
    from sentence_transformers import SentenceTransformer

    folder = tmp_path_factory.mktemp("embedder")
    SentenceTransformer(str(model("bert-bare")), device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("blank-row.csv", "vector error vector vector vector"),
        ("error-one-column.xlsx", "vector error vector"),
        ("error-with-id.xlsx", "vector error vector"),
    ],
)
def test_a_table_gives_a_line_for_each_row_or_is_refused(name, keys, embedder, predict, refused):
    assert "--skip-bad-rows" in refused(embedder, CASES / name)
    found = predict(embedder, CASES / name, "--skip-bad-rows")
    assert [list(line)[-1] for line in found] == keys.split()
    assert "with-id" not in name or [line["id"] for line in found] == ["1", "2", "3"]


def test_every_file_of_a_folder_is_answered(embedder, predict):
    assert len(predict(embedder, CASES / "topics")) == 4


def test_the_data_is_not_left_in_the_cache(adapter, predict, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "ZEROLOOP_CACHE", str(tmp_path / "cache"))
    predict(adapter("bert"), [{"query": "a cat", "document": "fish"}])
    assert list((tmp_path / "cache/data").iterdir()) == []


def assert_classes_as_in_stock_peft(found, texts, base, checkpoint, words=CLASSES):
    stock = tiny.stock(checkpoint) if base is None else reference.prompted(base, checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(base or checkpoint)
    for line, text in zip(found, texts, strict=True):
        expected = (-reference.class_losses(stock, tokenizer, text, words)).softmax(0)
        assert line["probabilities"] == pytest.approx(dict(zip(CLASSES, expected.tolist(), strict=True)), abs=1e-4)
        assert line["label"] == CLASSES[expected.argmax()]


def accuracy(found, rows, ours="label", theirs="label"):
    return sum(line[ours] == row[theirs] for line, row in zip(found, rows, strict=True)) / len(rows)


def test_a_prompts_classes_need_no_labels(predict, refused):
    best = STORED / "runs/prompt/best"
    base = ("--base", STORED / "t5")
    rows = lines(STORED / "labels-dev.jsonl")
    texts = [row["text"] for row in rows]
    found = predict(best, rows, *base)
    assert accuracy(found, rows) == evaluated(best)["dev/accuracy"]
    assert_classes_as_in_stock_peft(found, texts, STORED / "t5", best)
    assert predict(best, "\n".join(texts), *base, file="rows.txt") == found
    assert predict(best, "".join(f"{row['text']}\t{row['label']}\n" for row in rows), *base, file="rows.tsv") == found
    assert "which columns are the texts" in refused(best, "a cat\ta red dog\n", *base, file="rows.tsv")
    pair = predict(best, [{"text": "a cat", "text2": "a dog"}], *base)
    assert predict(best, [{"question": "a cat", "answer": "a dog"}], *base) == pair


@pytest.mark.slow
def test_every_form_of_prompt_tuning_predicts_as_it_was_evaluated(model, predict, tmp_path, capsys):
    rows = tiny.labelled(9)
    labelled = tiny.write(tmp_path / "labelled", rows)
    targets = [{"text": row["text"], "target": "red cat"} for row in rows]
    written = tiny.write(tmp_path / "targets", targets)
    words = ("red", "blue", "green")
    common = {"recipe": "prompt_tune", "train": labelled, "dev": labelled, "n_tokens": 3, "max_steps": 3}
    runs = {
        "bert": {"model": model("bert"), "kind": "combine"},
        "bert-bare": {"model": model("bert-bare")},
        "full": {"model": model("bert"), "full": True},
        "bart": {"model": model("bart"), "label_words": words},
        "writes": {"model": model("t5"), "train": written, "dev": written, "max_target_length": 4},
    }
    rig.launch(1, *(common | own | {"out": tmp_path / name} for name, own in runs.items()))
    texts = [row["text"] for row in rows]
    unlabelled = [{"text": text} for text in texts]

    for name in ("bert", "bert-bare", "full", "bart"):
        last = tmp_path / name / "last"
        found = predict(last, unlabelled)
        assert "random until trained" not in capsys.readouterr().out
        assert accuracy(found, rows) == rig.history(tmp_path / name)[-1]["dev/accuracy"]
        base = None if name == "full" else runs[name]["model"]
        assert_classes_as_in_stock_peft(found, texts, base, last, words if name == "bart" else CLASSES)

    stock = reference.prompted(model("t5"), tmp_path / "writes/last")
    tokenizer = AutoTokenizer.from_pretrained(model("t5"))
    for line, text in zip(predict(tmp_path / "writes/last", unlabelled), texts, strict=True):
        ids = stock.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=4)
        assert line == {"answer": tokenizer.decode(ids[0], skip_special_tokens=True)}


def stock_answer(stock, tokenizer, prompt, most, ends=(4,)):
    if isinstance(prompt, list):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt")
    written = stock.generate(**inputs, max_new_tokens=most, do_sample=False, eos_token_id=list(ends), pad_token_id=0)
    answer = written[0, inputs["input_ids"].shape[1] :].tolist()
    finished = answer[-1] in ends
    return {"answer": tokenizer.decode(answer[:-1] if finished else answer), "finished": finished}


def test_a_chat_checkpoint_answers_the_last_question_as_stock_peft_does(predict):
    best = STORED / "runs/sft/best"
    rows = lines(STORED / "chats-dev.jsonl")
    stock = tiny.stock(STORED / "llama", best)
    tokenizer = AutoTokenizer.from_pretrained(STORED / "llama")
    expected = [stock_answer(stock, tokenizer, row["messages"][:-1], 6) for row in rows]
    flags = ("--base", STORED / "llama", "--max-new-tokens", 6)
    assert predict(best, rows, *flags) == expected
    assert predict(best, [{"messages": row["messages"][:-1]} for row in rows], *flags, "--micro-tokens", 60) == expected


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_every_chat_format_asks_its_question(kind, model, adapter, predict):
    system = [{"role": "system", "content": "a tree"}]
    asked = [
        ({"question": "a cat"}, user("a cat")),
        ({"instruction": "a dog", "input": "runs", "system": "a tree", "output": ""}, system + user("a dog\n\nruns")),
        ({"conversations": [{"from": "human", "value": "fish"}, {"from": "gpt", "value": "red"}]}, user("fish")),
        ({"prompt": user("the sun")}, user("the sun")),
        ({"prompt": "a bird", "completion": assistant("red")}, user("a bird")),
        ({"chosen": user("a rock") + assistant("red"), "rejected": user("a rock") + assistant("big")}, user("a rock")),
        ({"prompt": "the moon", "chosen": " red", "rejected": " big"}, "the moon"),
        ({"prompt": "the big red"}, "the big red"),
        ({"question": "a cat", "prompt": "the sun runs", "completion": "red"}, "the sun runs"),
        ({"text": "small"}, "small"),
    ]
    stock = tiny.stock(model(kind), adapter(kind))
    tokenizer = AutoTokenizer.from_pretrained(model(kind))
    found = predict(adapter(kind), [row for row, _ in asked], "--max-new-tokens", 5, "--accept", "no-template")
    assert found == [stock_answer(stock, tokenizer, prompt, 5) for _, prompt in asked]
    assert len({line["answer"] for line in found}) > 3


def test_an_answer_stops_at_its_end_and_at_the_models_last_position(model, predict, refused, tmp_path):
    folder = Path(shutil.copytree(model("llama"), tmp_path / "model"))
    stock = tiny.stock(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = ["a cat", "the big red dog", "cat" + " cat" * 252]
    third = stock.generate(**tokenizer(prompts[0], return_tensors="pt"), max_new_tokens=3)[0, -1].item()
    stock.generation_config.update(eos_token_id=[4, third], do_sample=True, repetition_penalty=5.0)
    stock.generation_config.save_pretrained(folder)

    assert "--columns question=FIELD, or give --accept no-template" in refused(folder, [{"prompt": "a cat"}])
    as_text = ("--accept", "no-template")
    found = predict(folder, [{"prompt": prompt} for prompt in prompts], "--max-new-tokens", 8, *as_text)
    plain = tiny.stock(model("llama"))
    rooms = (8, 8, 3)
    assert found == [stock_answer(plain, tokenizer, *own, (4, third)) for own in zip(prompts, rooms, strict=True)]
    assert found[0]["finished"]
    assert "no room for an answer" in refused(folder, [{"prompt": "cat" + " cat" * 300}], *as_text)
    assert "no user's turn" in refused(folder, [{"messages": assistant("a cat")}])


def test_an_embedders_vectors_are_those_of_sentence_transformers(model, predict, refused, tmp_path):
    from sentence_transformers import SentenceTransformer

    prompts = {"query": "blue ", "document": "green "}
    stock = SentenceTransformer(str(model("bert-bare")), device="cpu", prompts=prompts)
    embedder = tmp_path / "embedder"
    stock.save(str(embedder), create_model_card=False)

    def vectors(*args, **options):
        return torch.tensor([line["vector"] for line in predict(embedder, *args, **options)])

    texts = ["the red cat", "a dog", "fish eats the big green rock", "a dog"]
    queries = stock.encode_query(texts, convert_to_tensor=True)
    torch.testing.assert_close(vectors([{"query": text} for text in texts]), queries)
    torch.testing.assert_close(vectors("\n".join(texts), "--embed-as", "query", file="rows.txt"), queries)
    corpus = [{"_id": str(at), "title": "sun", "text": text} for at, text in enumerate(texts)]
    documents = stock.encode_document([f"sun {text}" for text in texts], convert_to_tensor=True)
    torch.testing.assert_close(vectors(corpus, "--embed-as", "document"), documents)
    assert "give --embed-as" in refused(embedder, corpus)
    assert "no document among" in refused(embedder, [{"query": "a cat", "pos": ["a dog"]}], "--embed-as", "document")
    assert "choose with --embed-as" in refused(embedder, [{"query": "a cat", "document": "a dog"}])


@pytest.mark.slow
def test_checkpoints_of_the_embedding_and_preference_recipes(model, rows, predict, tmp_path):
    from sentence_transformers import SentenceTransformer

    pairs = [{"prompt": user(word), "chosen": assistant("red"), "rejected": assistant("blue")} for word in CLASSES]
    common = {"max_steps": 2, "lr": 0.03}
    embedding = {"recipe": "lora_embed", "model": model("bert-bare"), "train": rows[0], "query_prompt": "blue "}
    preferring = {"recipe": "lora_dpo", "model": model("llama"), "train": tiny.write(tmp_path / "pairs", pairs)}
    rig.launch(1, common | embedding | {"out": tmp_path / "embed"}, common | preferring | {"out": tmp_path / "dpo"})

    found = predict(tmp_path / "embed/last", [{"query": word} for word in CLASSES])
    cli.main(["export", str(tmp_path / "embed/last"), "--out", str(tmp_path / "export")])
    expected = SentenceTransformer(str(tmp_path / "export"), device="cpu").encode_query(CLASSES, convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([line["vector"] for line in found]), expected)

    stock = tiny.stock(model("llama"), tmp_path / "dpo/last")
    tokenizer = AutoTokenizer.from_pretrained(model("llama"))
    found = predict(tmp_path / "dpo/last", pairs, "--max-new-tokens", 4)
    assert found == [stock_answer(stock, tokenizer, pair["prompt"], 4) for pair in pairs]


def test_special_tokens_in_a_prompt_are_read_as_the_user_says(model, predict, refused):
    rendered = "<|im_start|>user\na cat<|im_end|>"
    expected = stock_answer(tiny.stock(model("llama")), AutoTokenizer.from_pretrained(model("llama")), rendered, 5)
    asked = (model("llama"), [{"prompt": rendered}], "--max-new-tokens", 5)
    assert predict(*asked, "--parse-special-tokens") == [expected]
    assert "--parse-special-tokens" in refused(*asked)
    assert predict(*asked, "--accept", "special-tokens") != [expected]


def test_a_score_that_is_not_finite_writes_nothing(model, refused, tmp_path):
    folder = Path(shutil.copytree(model("bert"), tmp_path / "model"))
    broken = tiny.stock(folder)
    broken.classifier.bias.data.fill_(torch.inf)
    broken.save_pretrained(folder)
    assert "score came out as inf" in refused(folder, [{"query": "a cat", "document": "fish"}])
    assert not (tmp_path / "out.jsonl").exists()
