"""Embedders, held to sentence-transformers."""

import json
import random
from types import SimpleNamespace

from engine import batches, distributed
from engine.checkpoint import store
from engine.embed import Embedder, data, evaluation, export, layout, retrieval, training
from engine.embed.inputs import Text
from engine.embed.options import Embedding, Prompts
from engine.errors import UserError
from engine.models import export as exporting

import edits
import numpy as np
import peft
import pytest
import rig
import tiny
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

ALONE = distributed.alone("cpu")
TEXTS = ["cat", "The Red dog runs", " a big tree\nsees the moon ", "ΟΔΟΣ é", " ".join(tiny.WORDS * 20)]
PROMPTS = {"query": "find the: ", "document": "a fish ", "other": "sun"}


def saved(base, folder, chain, transformer=(), **options):
    """A model as sentence-transformers saves it."""
    torch.manual_seed(0)
    body = modules.Transformer(str(base), **dict(transformer))
    body.tokenizer.pad_token = "<pad>"
    SentenceTransformer(modules=[body, *chain()], device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def plain(folder, **settings):
    """A model that was not trained to embed."""
    return Embedder(folder, allow_mismatch=True, **settings)


def with_dense():
    return [modules.Pooling(16, "cls"), modules.Dense(16, 12), modules.LayerNorm(12), modules.Normalize()]


def pooled_by(*modes, **options):
    return lambda: [modules.Pooling(16, modes, **options)]


TEXT_ONLY = {
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
LAYOUTS = {
    "dense": ("bert", with_dense, {"max_seq_length": 12}, {"prompts": PROMPTS}),
    "no prompt pooled": (
        "roberta",
        pooled_by("weightedmean", "cls", "max", "mean_sqrt_len_tokens", include_prompt=False),
        {"max_seq_length": 40, "do_lower_case": True},
        {"prompts": PROMPTS, "similarity_fn_name": "euclidean"},
    ),
    "shortened": (
        "modernbert",
        pooled_by("mean"),
        {"query_length": 7},
        {"truncate_dim": 5, "similarity_fn_name": "dot"},
    ),
    "t5": ("t5", pooled_by("mean"), {"max_seq_length": 30}, {"similarity_fn_name": "manhattan"}),
    "decoder": ("qwen3", pooled_by("lasttoken"), TEXT_ONLY, {"prompts": {"query": "<|im_start|>find "}}),
    "chat": ("llama", pooled_by("lasttoken"), {"max_seq_length": 40}, {"prompts": PROMPTS}),
}


def assert_same_vectors(ours, theirs, texts=TEXTS):
    queries, documents = theirs.encode_query(texts), theirs.encode_document(texts)
    np.testing.assert_allclose(ours.encode(texts, "query"), queries, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(ours.encode(texts, "document"), documents, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(ours.similarity(queries, documents), theirs.similarity(queries, documents), atol=1e-4)


def exported(checkpoint, out, **settings):
    exporting.export(lambda: export.job(str(checkpoint), **settings), checkpoint, out)
    return out


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_saved_model_and_its_export_give_the_librarys_vectors(name, model, tmp_path):
    kind, chain, transformer, options = LAYOUTS[name]
    folder = saved(model(kind), tmp_path / "model", chain, transformer, **options)
    ours = Embedder(folder, micro_tokens=64)
    assert_same_vectors(ours, SentenceTransformer(str(folder)))
    assert_same_vectors(ours, SentenceTransformer(str(exported(folder, tmp_path / "out"))))
    assert export.is_embedder(tmp_path / "out")
    assert Embedder(tmp_path / "out").spec.summary() == ours.spec.summary()


@pytest.mark.parametrize("kind", ["bert-bare", "distilbert", "llama", "gpt2"])
def test_a_plain_model_is_read_as_the_library_reads_it(kind, model, tmp_path):
    theirs = SentenceTransformer(str(model(kind)))
    theirs.tokenizer.pad_token = "<pad>"
    ours = plain(model(kind))
    assert_same_vectors(ours, theirs)
    assert_same_vectors(ours, SentenceTransformer(str(exported(model(kind), tmp_path / "out", allow_mismatch=True))))
    assert not export.is_embedder(model(kind))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_published_model_gives_the_librarys_vectors(name):
    prompts = {"query": "query: ", "document": "passage: "} if "e5" in name else {}
    ours = Embedder(name, query_prompt=prompts.get("query"), document_prompt=prompts.get("document"))
    texts = [*TEXTS[:4], "How do bees make honey?", "Bees turn nectar into honey. " * 100]
    assert_same_vectors(ours, SentenceTransformer(name, prompts=prompts), texts)


def test_what_would_give_other_vectors_is_refused(model, tmp_path):
    folder = saved(model("bert"), tmp_path / "model", with_dense)
    changes = {
        "a WordWeights module": ("modules.json", "layer_norm.LayerNorm", "word_weights.WordWeights"),
        "is a SparseEncoder": ("config_sentence_transformers.json", '"SentenceTransformer"', '"SparseEncoder"'),
        "set up with add_eos": ("sentence_bert_config.json", "{", '{"tokenizer_args": {"add_eos": true},'),
    }
    for message, (file, old, new) in changes.items():
        before = (folder / file).read_text()
        (folder / file).write_text(before.replace(old, new, 1))
        with pytest.raises(UserError, match=message):
            Embedder(folder)
        (folder / file).write_text(before)
    with pytest.raises(UserError, match="shorten the prompt"):
        Embedder(folder, max_length=5, query_prompt="the big red dog")
    with pytest.raises(UserError, match="must be a list"):
        Embedder(folder).encode("one text")


def test_a_texts_special_tokens_stay_text_and_the_passage_prompt_serves_documents(model, tmp_path):
    prompts = {"query": "[SEP]", "passage": "cat "}
    ours = Embedder(saved(model("bert"), tmp_path, pooled_by("mean"), prompts=prompts))
    assert ours.encoder.tokens(Text("dog [SEP] [CLS]", "query")).ids.tolist().count(2) == 2
    assert ours.spec.document_prompt == "cat "


@pytest.mark.parametrize("prompts", [("", ""), ("dog ", "fish ")])
def test_a_replaced_prompt_does_not_come_back_in_the_export(prompts, model, tmp_path):
    options = {"prompts": {"passage": "cat ", "all": "sun "}, "default_prompt_name": "all"}
    folder = saved(model("bert"), tmp_path / "model", pooled_by("mean"), **options)
    given = dict(zip(("query_prompt", "document_prompt"), prompts, strict=True))
    exporting.export(lambda: export.job(str(folder), **given), folder, tmp_path / "out")
    spec = Embedder(tmp_path / "out").spec
    assert (spec.query_prompt, spec.document_prompt, spec.other_prompts["passage"]) == (*prompts, prompts[1])


def test_an_early_versions_settings_are_read_and_max_length_replaces_them(model, tmp_path):
    folder = saved(model("bert"), tmp_path, with_dense, similarity_fn_name="dot")
    (folder / "sentence_bert_config.json").unlink()
    (folder / "sentence_roberta_config.json").write_text('{"max_seq_length": 9, "query_length": 5}')
    ours = Embedder(folder)
    assert_same_vectors(ours, SentenceTransformer(str(folder)))
    assert Embedder(folder, max_length=20).spec.limit("query") == 20
    vectors = torch.tensor(ours.encode(TEXTS))
    np.testing.assert_allclose(ours.spec.scores(vectors, vectors, 3).diagonal(), 1, atol=1e-5)


def test_search_finds_what_a_full_product_does(model, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK", 7)
    rng = random.Random(0)
    documents = sorted({tiny.sentence(rng) for _ in range(40)}) + [""]
    queries = [tiny.sentence(rng) for _ in range(9)]
    ours = plain(model("bert"), micro_tokens=16)
    scores = ours.similarity(ours.encode(queries, "query"), ours.encode(documents))
    for depth in (3, 10, 100):
        for hits, own in zip(ours.search(queries, documents, depth), scores, strict=True):
            np.testing.assert_allclose(hits.scores, np.sort(own)[::-1][:depth], atol=1e-5)
            np.testing.assert_allclose(hits.scores, own[hits.places], atol=1e-5)


def loaded(tmp_path, rows, **options):
    path = str(tiny.write(tmp_path / "rows.jsonl", rows))
    return data.load(Embedding(**{"train": (path,), "dev": (path,)} | options), ALONE)


@pytest.mark.parametrize(
    "names", [("anchor", "positive"), ("query", "pos"), ("question", "answer"), ("sentence1", "sentence2")]
)
def test_plain_pairs_are_read(names, tmp_path):
    pairs = [("a cat", "the cat"), ("a dog", "the dog")]
    found = loaded(tmp_path, [dict(zip(names, pair, strict=True)) for pair in pairs])
    examples = [found.train.draw(at, 8) for at in range(2)]
    assert [(example.query.text, *example.documents) for example in examples] == pairs
    assert sorted(doc.text for doc in found.dev["dev"].corpus) == ["the cat", "the dog"]


def test_rows_that_cannot_teach_are_refused_with_their_place(tmp_path):
    good = {"query": "a", "pos": ["b c"], "neg": ["d e"]}
    with pytest.raises(UserError, match=r"rows.jsonl:2: .* missing or empty"):
        loaded(tmp_path, [{"question": "a", "answer": "b"}, {"question": "c", "answer": " "}])
    with pytest.raises(UserError, match="rows.jsonl:2: --distill needs a teacher"):
        loaded(tmp_path, [good | {"pos_scores": [1], "neg_scores": [0]}, good], distill=1.0)
    with pytest.raises(UserError, match="has no negative"):
        loaded(tmp_path, [good, good], batch_size=1, group_size=1)


def test_duplicates_and_other_positives_are_no_negatives(tmp_path):
    rows = [
        {"query": "pets", "pos": ["a cat", "a dog"], "neg": ["a  fish", "a rock"]},
        {"query": "barks", "pos": ["a  dog"], "neg": ["a cat", "a rock", "pets"]},
        {"query": "swims", "pos": ["a fish"]},
        {"query": "meows", "pos": ["a cat"]},
        {"query": "pets", "pos": ["a fish"]},  # not in the step
    ]
    train = loaded(tmp_path, rows).train
    for epoch in range(4):
        contrast = training.Contrast([train.draw(at, 8, 0, epoch) for at in (epoch % 2, 2, 3, 4)])
        documents = [data.content(text.text) for text in contrast.texts[4:]]
        assert sorted(documents) == ["a cat", "a dog", "a fish", "a rock", "pets"]
        negatives = [
            {text for at, text in enumerate(documents) if at != own[0] and at not in ignored}
            for own, ignored in zip(contrast.own, contrast.ignored, strict=True)
        ]
        assert negatives[:2] == [{"a rock"}, {"a cat", "a fish", "a rock", "pets"}]


def beir(folder, count=24):
    """Each of the first half of the documents answers a query."""
    rng = random.Random(0)
    texts = list(dict.fromkeys(tiny.sentence(rng, 12) for _ in range(count)))
    queries = {str(at): f"{text[:14]} {tiny.WORDS[at]}" for at, text in enumerate(texts[: count // 2])}
    (folder / "qrels").mkdir(parents=True)
    tiny.write(folder / "corpus.jsonl", [{"_id": f"d{at}", "text": text} for at, text in enumerate(texts)])
    tiny.write(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    for split in ("train", "dev"):
        lines = "".join(f"{name}\td{name}\t1\n" for name in queries)
        (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + lines)
    corpus = {f"d{at}": text for at, text in enumerate(texts)}
    return InformationRetrievalEvaluator(queries, corpus, {name: {f"d{name}"} for name in queries}, write_csv=False)


def test_a_dev_set_has_its_whole_corpus_whatever_a_run_ranks(tmp_path):
    beir(tmp_path)
    (tmp_path / "run").write_text("0 Q0 d20 1 9 x\n")
    options = {"train": (str(tmp_path),), "dev": (str(tmp_path),), "run": (str(tmp_path / "run"),)}
    whole = data.load(Embedding(**options), ALONE)
    cut = data.load(Embedding(**options, dev_documents=15), ALONE).dev["dev"]
    dev = whole.dev["dev"]
    assert (len(dev.corpus), len(cut.corpus), len(whole.train.draw(0, 8).documents)) == (24, 15, 2)
    assert [group.docs[0].id for group in dev.queries] == [f"d{at}" for at in range(12)]
    assert {group.docs[0] for group in dev.queries} <= set(cut.corpus)
    assert dev.fingerprint != cut.fingerprint


def test_evaluation_passes_over_the_query_itself_and_counts_what_it_missed(model, tmp_path):
    rows = [{"query": "a cat", "pos": ["the dog", "red sun"], "neg": ["big tree"]}, {"query": "fish", "pos": ["a cat"]}]
    dev = loaded(tmp_path, rows).dev["dev"]
    with retrieval.Index(plain(model("bert")).vectors, dev.corpus) as index:
        whole, other = evaluation.retrieve(index, dev, 10)
        first, _ = evaluation.retrieve(index, dev, 1)
    found = {doc.text: label for doc, label in zip(whole.docs, whole.labels, strict=True)}
    assert (found, whole.missed, len(other.docs)) == ({"the dog": 1, "red sun": 1, "big tree": 0}, [], 4)
    assert (first.docs, sum(first.labels) + sum(first.missed)) == (whole.docs[:1], 2)


def test_an_instruction_of_all_rows_ships_as_the_querys_prompt(model, tmp_path):
    train = loaded(tmp_path, [row | {"prompt": "find the"} for row in tiny.groups(3)]).train
    ours = plain(model("bert"))
    spec = layout.choose(ours.source, None, None, Prompts(), train.groups.instruction)
    query = train.draw(0, 2).query
    shipped = plain(model("bert"), query_prompt=spec.query_prompt).encoder.tokens(Text(query.text, "query"))
    assert ours.encoder.tokens(query).ids.tolist() == shipped.ids.tolist()
    assert spec.query_prompt == "find the "
    with pytest.raises(UserError, match="takes the place of --query-prompt"):
        layout.choose(ours.source, None, None, Prompts(query_prompt="a "), train.groups.instruction)


def test_the_second_pass_has_the_dropout_of_the_first(model, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "BLOCK", 2)
    vectorizer = plain(model("bert")).vectorizer.requires_grad_().train()
    train = loaded(tmp_path, tiny.groups(5)).train
    contrast = training.Contrast([train.draw(at, 3) for at in range(5)])
    share = batches.pieces.encode(list(enumerate(contrast)), vectorizer.encoder)
    step = batches.Step(1, 1.0, batches.pieces.align(share, 40, ALONE), 1.0, {}, joined=contrast)

    class Engine(SimpleNamespace):
        __call__ = staticmethod(vectorizer)

    passes = training.Passes(Engine(module=vectorizer), step, ALONE)
    assert len(passes.calls) > 2
    for block in passes.blocks():
        (block.queries @ block.documents.T).square().sum().backward()
    for term in passes.second_pass():
        term.backward()
    found = {name: p.grad for name, p in vectorizer.named_parameters() if p.grad is not None}

    vectorizer.zero_grad()
    outputs = [call.with_graph(lambda batch: vectorizer(**vectorizer.collate(batch))) for call in passes.calls]
    vectors = torch.cat(outputs)[torch.cat(passes.rows).argsort()]
    (vectors[:5] @ vectors[5:].T).square().sum().backward()
    rig.assert_close(found, {name: p.grad for name, p in vectorizer.named_parameters() if p.grad is not None})
    assert not np.allclose(vectors[:1].detach(), plain(model("bert")).encode([contrast[0].text]), atol=1e-3)


def triplets(count):
    """No text repeats, as the library would count a repeat as a negative."""
    rng = random.Random(0)
    texts = iter(dict.fromkeys(tiny.sentence(rng, 12) for _ in range(4 * count)))
    scores = [{"pos_scores": [rng.random()], "neg_scores": [rng.random()]} for _ in range(count)]
    return [{"query": next(texts), "pos": [next(texts)], "neg": [next(texts)], **teacher} for teacher in scores]


def librarys_step(folder, adapter, rows, make_loss):
    """The loss of one step over all rows, and the adapter's gradients."""
    theirs = SentenceTransformer(str(folder))
    stock = peft.PeftModel.from_pretrained(theirs[0].model, adapter, is_trainable=True)
    theirs.eval()
    columns = [[row["query"] for row in rows], *([row[side][0] for row in rows] for side in ("pos", "neg"))]
    prompts = [theirs.prompts[name] for name in ("query", "document", "document")]
    features = [theirs.preprocess(texts, prompt=prompt) for texts, prompt in zip(columns, prompts, strict=True)]
    loss = make_loss(theirs)(features, torch.tensor([row["pos_scores"] + row["neg_scores"] for row in rows]))
    loss.backward()
    return loss.item(), {name: p.grad for name, p in stock.named_parameters() if p.requires_grad}


def cached(theirs):
    return losses.CachedMultipleNegativesRankingLoss(theirs, mini_batch_size=4)


def matryoshka(theirs):
    return losses.MatryoshkaLoss(theirs, cached(theirs), [16, 8, 3])


def distilled(theirs):
    def scaled(queries, documents):
        return 20 * torch.cosine_similarity(queries, documents, dim=-1)

    both = losses.MultipleNegativesRankingLoss(theirs), losses.DistillKLDivLoss(theirs, scaled, temperature=2.0)
    return lambda features, teacher: both[0](features, None) + 0.5 * both[1](features, teacher)


@pytest.mark.slow
def test_loss_and_gradients_are_the_librarys_on_any_layout(model, tmp_path):
    rows = triplets(11)
    starts = {}
    for kind, mode in (("bert", "mean"), ("qwen3", "lasttoken")):
        folder = saved(model(kind), tmp_path / kind, pooled_by(mode), TEXT_ONLY, prompts=PROMPTS)
        torch.manual_seed(1)
        targets = ["query", "output.dense", "k_proj", "up_proj"]
        config = peft.LoraConfig(r=3, init_lora_weights=False, target_modules=targets)
        adapted = peft.get_peft_model(transformers.AutoModel.from_pretrained(folder), config)
        adapted.save_pretrained(tmp_path / f"{kind}-adapter")
        starts[kind] = {"model": folder, "init_from": tmp_path / f"{kind}-adapter"}
    bert, decoder = starts.values()

    def run(ranks, *cases):
        common = rig.GRADIENTS | {"recipe": "lora_embed", "micro_tokens": 50}
        many = []
        for at, (_, own_rows, options) in enumerate(cases):
            train = tiny.write(tmp_path / f"{ranks}-{at}.jsonl", own_rows)
            many.append(common | options | {"train": train, "out": tmp_path / f"{ranks}-{at}"})
        for outcome, (make_loss, own_rows, options) in zip(rig.launch(ranks, *many), cases, strict=True):
            loss, gradients = librarys_step(options["model"], options["init_from"], own_rows, make_loss)
            assert rig.history(outcome.out)[0]["loss"] == pytest.approx(loss, abs=1e-4), options
            rig.assert_close(rig.gradients(outcome.out), gradients, 1e-4, options)

    run(1, (cached, rows, bert | {"micro_tokens": 4096}), (cached, rows, bert | {"fast": False}))
    run(
        2,
        *((cached, rows, bert | {"zero": stage}) for stage in range(4)),
        (cached, rows[:1], bert | {"zero": 3, "micro_tokens": 16}),  # one rank has no query, and needs filler
        (matryoshka, rows, decoder | {"zero": 3, "matryoshka": (8, 3), "grad_checkpoint": True}),
        (distilled, rows, decoder | {"zero": 2, "distill": 0.5, "temperature": 2}),
    )


@pytest.mark.slow
def test_the_loss_leaves_out_what_is_no_negative_on_two_ranks_and_in_bf16(model, tmp_path):
    rows = [
        {"query": "big", "pos": ["a cat"], "neg": ["the rock"]},
        {"query": "red", "pos": ["a cat"], "neg": ["big", "the rock"]},
        {"query": "big", "pos": ["fast dog"]},
        {"query": "sun", "pos": ["moon"], "neg": ["a cat"]},
    ]
    lists = {  # the positive, then the negatives
        ("big", "a cat"): ["the rock", "moon"],
        ("red", "a cat"): ["the rock", "big", "fast dog", "moon"],
        ("big", "fast dog"): ["the rock", "moon"],
        ("sun", "moon"): ["a cat", "the rock", "big", "fast dog"],
    }
    theirs = SentenceTransformer(str(model("bert")))
    expected = 0.0
    for (query, positive), negatives in lists.items():
        scores = 20 * theirs.similarity(theirs.encode([query]), theirs.encode([positive, *negatives]))[0]
        expected -= scores.log_softmax(0)[0].item() / len(lists)
    options = rig.GRADIENTS | {"recipe": "lora_embed", "model": model("bert"), "micro_tokens": 16}
    options["train"] = tiny.write(tmp_path / "rows.jsonl", rows)
    exact, half = rig.launch(2, *(options | {"precision": name, "out": tmp_path / name} for name in ("fp32", "bf16")))
    assert rig.history(exact.out)[0]["loss"] == pytest.approx(expected, abs=1e-4)
    assert rig.history(half.out)[0]["loss"] == pytest.approx(expected, abs=0.1)
    rig.assert_close(rig.gradients(half.out), rig.gradients(exact.out), 0.2)


@pytest.mark.slow
def test_a_killed_run_resumes_and_its_export_gives_the_evaluated_vectors(model, tmp_path):
    evaluator = beir(tmp_path / "data")
    folder = saved(model("bert"), tmp_path / "model", with_dense)
    options = {"recipe": "lora_embed", "model": folder, "train": tmp_path / "data", "dev": tmp_path / "data", "zero": 3}
    options |= {"batch_size": 5, "max_steps": 6, "save_every": 2, "micro_tokens": 30, "lr": 0.02, "dropout": 0.1}
    options |= {"query_prompt": "find: ", "matryoshka": 6}
    broken = options | {"out": tmp_path / "broken"}
    rig.kill_after_step(3, broken, log=tmp_path / "log")
    own_loss = edits.edited(tmp_path, "lora_embed", "embedders.md", "Another loss")
    whole, resumed, full, edited, dry = rig.launch(
        2,
        options | {"out": tmp_path / "whole"},
        broken,
        options | {"out": tmp_path / "full", "full": True, "zero": 1, "dropout": 0, "lr": 0.005},
        options | {"out": tmp_path / "edited", "recipe": own_loss, "max_steps": 1},
        options | {"dry_run": True},
    )
    assert "resuming at step 2" in resumed.output
    rig.assert_same_run(resumed.out, whole.out)
    assert rig.history(edited.out)[1]["loss"] > rig.history(whole.out)[1]["loss"]
    assert "[CLS]find: " in dry.output

    before = SentenceTransformer(str(folder), prompts={"query": "find: "})
    assert rig.history(whole.out)[0]["dev/nDCG@10"] == pytest.approx(evaluator(before)["cosine_ndcg@10"])
    for run in (whole, full):
        after = SentenceTransformer(str(exported(run.out / "last", tmp_path / f"{run.out.name}-export")))
        assert_same_vectors(Embedder(run.out / "last"), after)
        assert not torch.equal(after[2].linear.weight, before[2].linear.weight)
        last = rig.history(run.out)[-1]
        assert last["dev/nDCG@10"] == pytest.approx(evaluator(after)["cosine_ndcg@10"])
        after.truncate_dim = 6
        assert last["dev-6d/RR@10"] == pytest.approx(evaluator(after)["cosine_mrr@10"])


@pytest.mark.slow
def test_a_search_picks_the_better_embedder(model, rows, tmp_path):
    out = tmp_path / "search"
    options = {"recipe": rig.ROOT / "recipes/lora_embed.py", "space": "scale=5,30", "search": "grid", "out": out}
    fixed = {"model": model("bert"), "train": rows[0], "dev": rows[1], "max_steps": 3, "lr": 0.02}
    command = ["python", rig.ROOT / "recipes/tune_search.py", *rig.words(options), "--", *rig.words(fixed)]
    with rig.process(*command, log=tmp_path / "log", RAY_AUTH_TOKEN="test") as search:
        assert search.wait(600) == 0, (tmp_path / "log").read_text()
    best, other = json.loads((out / "trials.json").read_text())["trials"]
    assert best["dev/nDCG@10"] >= other["dev/nDCG@10"]
    assert store.verify(out / "best")["settings"]["scale"] == best["scale"] != other["scale"]
    assert Embedder(out / "best").encode(["a cat"]).shape == (1, 16)


def test_an_adapter_that_the_library_saved_keeps_its_pooling_and_prompts(model, tmp_path):
    def with_adapter(folder, *chain):
        body = modules.Transformer(str(model("bert-bare")), max_seq_length=12)
        theirs = SentenceTransformer(modules=[body, modules.Pooling(16, "cls"), *chain], device="cpu", prompts=PROMPTS)
        theirs.add_adapter(peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
        theirs.save(str(folder), create_model_card=False)
        return theirs

    theirs = with_adapter(tmp_path / "plain", modules.Normalize())
    assert_same_vectors(Embedder(tmp_path / "plain"), theirs)
    with_adapter(tmp_path / "dense", modules.Dense(16, 12))
    with pytest.raises(UserError, match="layers after the pooling have weights"):
        Embedder(tmp_path / "dense")


def test_a_subset_of_the_dev_queries_has_only_those_that_can_be_measured(tmp_path):
    rows = [{"query": f"q{at}", "docs": [f"a {at}", f"b {at}"], "labels": [int(at < 3), 0]} for at in range(30)]
    path = (str(tiny.write(tmp_path / "rows.jsonl", rows)),)
    (dev,) = data.load(Embedding(train=path, dev=path, dev_queries=3), ALONE).dev.values()
    assert [group.query.text for group in dev.queries] == ["q0", "q1", "q2"]
