"""Token ids: truncation, text that stays text, and the built-in templates."""

import functools
import logging
import random
from concurrent.futures import ThreadPoolExecutor

from engine.errors import UserError
from engine.models.text import Tokenizer
from engine.rerank import Reranker
from engine.retrieval.groups import Group, Item

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

load = functools.cache(Reranker)
hostile = st.lists(
    st.sampled_from([*tiny.SPECIAL, "{query}", "{document}", "{break}", "{{ 1 }}", " cat", "\n", "é", "<|im_"]),
    min_size=1,
    max_size=6,
).map("".join)


def ids(reranker, query, document, **more):
    return reranker.builder.tokens(Group(Item(query), [], [], **more), [Item(document)])[0].ids.tolist()


def test_an_impossible_limit_is_refused(model):
    with pytest.raises(UserError, match="leaves no room"):
        Reranker(model("llama"), max_length=20)
    with pytest.raises(UserError, match="--max-query-length must be below"):
        Reranker(model("bert"), max_length=20, max_query_length=17)
    with pytest.raises(UserError, match="once each"):
        Reranker(model("llama"), template="{query} only")


@given(hostile, hostile)
def test_text_stays_text(model, query, document):
    for kind, template, special in (("bert", None, [1, 2, 2]), ("llama", tiny.TEMPLATE, [3, 4])):
        reranker = load(model(kind), template=template, max_query_length=200)
        found = ids(reranker, query, document)
        whole = (
            f"<|im_start|>Query: {query}\nDocument: {document}<|im_end|>\n"
            if template
            else f"[CLS]{query}[SEP]{document}[SEP]"
        )
        assert [token for token in found if token < len(tiny.SPECIAL)] == special
        assert len(found) == 256 or reranker.source.tokenizer.stock.decode(found) == whole


def test_text_stays_text_where_the_vocabulary_itself_holds_the_special_token():
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram([("<unk>", 0), ("</s>", 0), *((char, -9) for char in "</s>a")], 0)
    )
    tokenizer = Tokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    )
    assert tokenizer.text("a</s>") == [6, 2, 3, 4, 5]
    assert tokenizer.markup(tokenizer.protect("</s>") + "</s>")[0] == [2, 3, 4, 5, 1]


@pytest.mark.parametrize("kind", ["bert", "deberta-v2", "llama", "gpt2"])
@pytest.mark.parametrize("fast", [True, False])
def test_a_pair_scores_the_same_alone_and_in_any_batch(model, kind, fast):
    documents = ["cat", "cat dog", "the red bird sees a big tree", "cat dog", "<pad> <|im_end|>"]
    reranker = Reranker(model(kind), fast=fast)
    alone = [reranker.score("a cat", [document])[0] for document in documents]
    assert reranker.score("a cat", documents) == pytest.approx(alone, abs=1e-5) and len(set(alone)) == 4
    assert [at for at, _ in reranker.rank("a cat", documents[:3])] == sorted(range(3), key=lambda at: -alone[at])


def test_no_padding_no_repeated_prefix_and_no_unread_logit(model):
    reranker, seen = Reranker(model("qwen3"), template=tiny.TEMPLATE), {}
    base = reranker.scorer.base

    def counted(name, forward, hidden):  # not a hook, which would be shown every position
        seen[name] = hidden.shape[:2].numel()
        return forward(hidden)

    for name, module in (
        ("first", base.model.layers[0].mlp.up_proj),
        ("last", base.model.layers[-1].mlp.up_proj),
        ("head", base.lm_head),
    ):
        module.forward = functools.partial(counted, name, module.forward)
    documents = ["dog", "bird sees", "fish eats a tree"]
    reranker.score("a cat", documents)
    shared = len(ids(reranker, "a cat", "dog")) - 3
    assert seen == {"first": shared + (1 + 2 + 4) + 3 * 2, "last": 3}


def test_bf16_scores_come_in_fp32(model):
    for kind in ("bert", "llama"):
        scores = torch.tensor(Reranker(model(kind), precision="bf16").score("cat", tiny.WORDS))
        assert len(scores.unique()) == len(scores) and (scores != scores.bfloat16()).any()


def test_built_in_templates_give_the_documented_ids(model):
    query, document = "what is a cat?", "A cat runs."
    qwen, bge = (
        Reranker(model("llama"), template=name, max_length=256, instruction="Find it") for name in ("qwen3", "bge")
    )
    stock = qwen.source.tokenizer.stock
    system = "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    system += 'Note that the answer can only be "yes" or "no".'
    body = f"<Instruct>: Find it\n<Query>: {query}\n<Document>: {document}"
    parts = (
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n",
        body,
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    )
    assert ids(qwen, query, document) == sum(map(stock.encode, parts), [])
    assert ids(bge, query, document, instruction="Mine") == sum(
        map(stock.encode, (f"A: {query}", "\n", f"B: {document}", "\n", "Mine")), []
    )
    assert qwen.spec.answers == tuple(stock.convert_tokens_to_ids(["yes", "no"])) and bge.spec.answers == (
        stock.convert_tokens_to_ids("Yes"),
    )


def test_a_listwise_prompt_orders_the_best_by_their_numbers_logits(model):
    reranker, documents = Reranker(model("llama")), ["dog", "red fish", "a tree", "sun"]
    best = [at for at, _ in reranker.rank("a cat", documents)[:3]]
    listing = "".join(f"\nDocument {number}: {documents[at]}" for number, at in enumerate(best, 1))
    text, tokenizer = reranker.spec.listwise.format(query="a cat", documents=listing), reranker.source.tokenizer.stock
    logits = tiny.stock(model("llama"))(**tokenizer(text, return_tensors="pt")).logits[0, -1]
    expected, found = (
        logits[tokenizer.convert_tokens_to_ids(list("123"))],
        reranker.score("a cat", documents, listwise=3),
    )
    assert [found[at] - found[best[0]] for at in best] == pytest.approx((expected - expected[0]).tolist(), abs=1e-5)
    assert found.index(min(found)) not in best


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_eight_threads_share_a_reranker(model, adapter, kind):
    reranker = Reranker(adapter(kind))
    rows = tiny.groups(64)

    def score(row):
        return reranker.score(row["query"], row["pos"] + row["neg"])

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(score, rows)) == list(map(score, rows))


def test_a_reranker_leaves_its_host_alone(adapter, caplog):
    def host():
        loggers = [logging.getLogger(name) for name in ("", "transformers", "DeepSpeed", "huggingface_hub")]
        return {
            "random": [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
            "threads": torch.get_num_threads(),
            "levels": [logger.level for logger in loggers],
            "modes": [torch.is_grad_enabled(), torch.get_default_dtype()],
        }

    folders = [adapter("bert"), adapter("llama")]
    caplog.set_level(logging.WARNING, "transformers")  # the tests' own is ERROR, which is also what a run sets
    torch.set_num_threads(3)
    try:
        before = host()
        for folder in folders:
            Reranker(folder).rank("a cat", ["dog", "fish"])
        assert host() == before
    finally:
        torch.set_num_threads(1)


def test_a_huge_document_is_tokenised_only_as_far_as_it_is_used(model, monkeypatch):
    reranker = Reranker(model("llama"), template=tiny.TEMPLATE)
    tokenizer = reranker.source.tokenizer
    markup, lengths = tokenizer.markup, []
    monkeypatch.setattr(tokenizer, "markup", lambda text: lengths.append(len(text)) or markup(text))
    assert ids(reranker, "cat", "the dog " * 3_500_000) == ids(reranker, "cat", "the dog " * 300)
    assert max(lengths) < 200_000
