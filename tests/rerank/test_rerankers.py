"""Published rerankers score as their makers' code scores them: sentence-transformers' layouts, and model cards."""

import functools
import json
import re
import shutil

from engine import cli
from engine.errors import UserError
from engine.rerank import Reranker
from engine.rerank.spec import Spec

import families
import peft
import pytest
import reference
import rig
import tiny
import tiny_vision
import torch
import transformers

QUERY = "a cat"
DOCUMENTS = ["the red cat", " a dog eats {{ 7 * 7 }} {query}\n", "fish", "the big bird sees a small green tree"]


def said(role, structured=False):
    content = ".content[0].text" if structured else ".content"
    return f"(messages | selectattr('role', 'eq', '{role}') | first){content}"


ROLES = (
    "<|im_start|>{% if messages[0].role == 'system' %}Task: {{ messages[0].content }}{% else %}Be fair.{% endif %}\n"
    f"Query: {{{{ {said('query')} }}}}\nDocument: {{{{ {said('document')} }}}}<|im_end|>"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRIMMING = f"<|im_start|>{{{{ {said('document', True)} | trim }}}} or {{{{ {said('query', True)} }}}}<|im_end|>"
PROMPTED = {"prompts": {"query": "the sun sees "}, "default_prompt_name": "query"}


def layouts():
    """By name: the base, its task, its chat template, the modules after it, and the CrossEncoder's own settings."""
    from sentence_transformers.cross_encoder.modules import LogitScore
    from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize, Pooling

    def score(width, labels=1):
        return Dense(width, labels, activation_function=None, module_output_name="scores")

    torch.manual_seed(0)
    norm = LayerNorm(16)
    torch.nn.init.normal_(norm.norm.weight)
    token = tiny.tokenizer("llama").convert_tokens_to_ids
    ettin = [Pooling(16, "cls"), Dense(16, 16, bias=False, activation_function=torch.nn.GELU()), norm, score(16)]
    every_mode = [Pooling(16, Pooling.POOLING_MODES), Dense(96, 8, use_residual=True), Dropout(), Normalize(), score(8)]
    by_token = [Dense(16, 8, module_input_name="token_embeddings"), Pooling(8, "mean", include_prompt=False), score(8)]
    return {
        "classifier": ("bert", "sequence-classification", None, [], PROMPTED),
        "causal classifier": ("llama", "sequence-classification", ROLES, [], {}),
        "two words": ("qwen3", "text-generation", ROLES, [LogitScore(token("1"), token("0"))], {}),
        "one word": ("llama", "text-generation", ROLES, [LogitScore(token("Yes"))], PROMPTED),
        "trimmed parts": ("gemma2", "text-generation", TRIMMING, [LogitScore(token("cat"), token("dog"))], {}),
        "no template": ("llama", "text-generation", None, [LogitScore(token("yes"), token("no"))], {}),
        "ettin": ("modernbert-mean", "feature-extraction", None, ettin, {}),
        "every pooling": ("bert", "feature-extraction", None, every_mode, {}),
        "without the prompt": ("xlm-roberta", "feature-extraction", None, by_token, PROMPTED),
        "last token": ("qwen3", "feature-extraction", ROLES, [Pooling(16, "lasttoken"), score(16)], {}),
        "causal mean": ("llama", "feature-extraction", ROLES, [Pooling(16, "mean"), score(16, labels=2)], {}),
        "t5 encoder": ("t5", "feature-extraction", None, [Pooling(16, "mean"), score(16)], {}),
    }


NAMES = ["classifier", "causal classifier", "two words", "one word", "trimmed parts", "no template", "ettin"]
NAMES += ["every pooling", "without the prompt", "last token", "causal mean", "t5 encoder"]


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """The folder into which sentence-transformers has saved a layout."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer

    @functools.cache
    def made(name):
        kind, task, template, modules, settings = layouts()[name]
        transformer = Transformer(
            str(model(kind)),
            transformer_task=task,
            processor_kwargs={"chat_template": template, "pad_token": "<pad>", "model_max_length": 200},
            config_kwargs={"pad_token_id": 0},
            processing_kwargs={"chat_template": {"add_generation_prompt": True}},
        )
        folder = tmp_path_factory.mktemp("layout")
        CrossEncoder(modules=[transformer, *modules], **settings).save(str(folder), create_model_card=False)
        return folder

    return made


def their_scores(folder, documents=DOCUMENTS, query=QUERY, **options):
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    logits = CrossEncoder(str(folder)).predict(pairs, activation_fn=torch.nn.Identity(), **options)
    return pytest.approx((logits if logits.ndim == 1 else logits[:, 1] - logits[:, 0]).tolist(), abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_every_layout_scores_as_in_sentence_transformers(name, saved):
    expected = their_scores(saved(name))
    assert len(set(expected.expected)) > 2
    for fast in (True, False):
        assert Reranker(saved(name), fast=fast).score(QUERY, DOCUMENTS) == expected


def test_an_instruction_is_their_prompt_and_a_long_document_is_cut_as_there(saved):
    ours = Reranker(saved("two words"))
    assert ours.score(QUERY, DOCUMENTS, instruction="Find it") == their_scores(saved("two words"), prompt="Find it")
    long = ["the red cat" + " sees a tree" * 100]
    for name in ("two words", "ettin"):
        assert Reranker(saved(name)).score(QUERY, long) == their_scores(saved(name), long)
        query = "a big dog " * 45  # over half the length, and the pair fits
        assert Reranker(saved(name)).score(query, ["fish"]) == their_scores(saved(name), ["fish"], query)


def test_a_stored_run_keeps_the_input_that_it_was_trained_with(saved, tmp_path):
    tiny.save_adapter(saved("two words"), tmp_path)
    stored = {"task": "rerank", "scorer": "yes-no", "max_length": 99, "template": tiny.TEMPLATE, "answers": [300, 301]}
    (tmp_path / "zeroloop.json").write_text(json.dumps(stored))
    assert Reranker(tmp_path).spec == Spec("yes-no", 99, tiny.TEMPLATE, answers=(300, 301))


@pytest.fixture(scope="module")
def trained(saved, monot5, rows, tmp_path_factory):
    """Runs at ZeRO-3 on two ranks, by name."""
    runs = {name: {"model": saved(name)} for name in NAMES}
    runs["in full"] = {"model": saved("every pooling"), "full": True}
    runs["in bf16"] = {"model": saved("ettin"), "precision": "bf16"}
    runs["gradients"] = {"model": saved("every pooling"), "full": True, "group_size": 100} | rig.GRADIENTS
    runs["monot5"] = {"model": monot5}
    folder = tmp_path_factory.mktemp("runs")
    common = {"train": rows[0], "lr": 0.03, "max_steps": 2, "batch_size": 4, "zero": 3}
    outcomes = rig.launch(2, *(common | own | {"out": folder / name} for name, own in runs.items()))
    assert not any("random until trained" in outcome.output for outcome in outcomes)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "in full", "in bf16"])
def test_every_layout_trains_and_ships_what_was_evaluated(name, trained, saved, tmp_path):
    base = saved({"in full": "every pooling", "in bf16": "ettin"}.get(name, name))
    scores = Reranker(trained / name / "last").score(QUERY, DOCUMENTS)
    assert scores != their_scores(base)
    cli.main(["export", str(trained / name / "last"), "--out", str(tmp_path)])
    assert scores == their_scores(tmp_path)
    assert Reranker(tmp_path).score(QUERY, DOCUMENTS) == pytest.approx(scores, abs=1e-4)
    for module in sorted(base.glob("*_Dense"))[:1]:
        before, after = (rig.tensors(folder / module.name)["linear.weight"] for folder in (base, tmp_path))
        assert not torch.allclose(before, after, atol=1e-2)


@pytest.mark.slow
def test_a_pooled_heads_gradients_are_those_of_sentence_transformers(saved, trained):
    from sentence_transformers import CrossEncoder

    folder = saved("every pooling")
    theirs = CrossEncoder(str(folder)).eval()

    def score(query, document):
        return theirs(theirs.preprocess([(query, document)]))["scores"][0, 0]

    expected = {}
    for name, gradient in reference.gradients(theirs, reference.ranking_loss(score, tiny.groups(9))).items():
        number, _, rest = name.partition(".")
        expected[rest.removeprefix("model.") if number == "0" else f"score.layers.{int(number) - 1}.{rest}"] = gradient
    rig.assert_close(rig.gradients(trained / "gradients"), expected, 1e-4)


def edited(folder, target, name, change):
    shutil.copytree(folder, target)
    (target / name).write_text(change((target / name).read_text()))
    return target


def test_what_can_not_be_scored_as_there_is_refused_with_the_cause(saved, tmp_path):
    cases = {
        "WeightedLayerPooling module": ("ettin", "modules.json", ".LayerNorm", ".WeightedLayerPooling"),
        "takes other": ("ettin", "2_Dense/config.json", 'input_name": "sentence_embedding', 'input_name": "other'),
        "activation function is os.": ("ettin", "2_Dense/config.json", "torch.nn.modules.activation.", "os."),
        "rewrites or cuts the query": ("two words", "chat_template.jinja", " }}\nDocument", " | lower }}\nDocument"),
        "cuts the document": ("two words", "chat_template.jinja", " }}<|im_end|>", "[:2000] }}<|im_end|>"),
        "does not show both": ("two words", "chat_template.jinja", "'document'", "'passage'"),
    }
    for at, (cause, (name, file, old, new)) in enumerate(cases.items()):
        folder = edited(saved(name), tmp_path / str(at), file, lambda text, old=old, new=new: text.replace(old, new))
        with pytest.raises(UserError, match=cause):
            Reranker(folder)
    assert Reranker(folder, template=tiny.TEMPLATE).spec.answers == Reranker(saved("two words")).spec.answers
    with pytest.raises(UserError, match="--listwise needs"):
        Reranker(saved("two words")).score(QUERY, DOCUMENTS, listwise=2)
    headless = shutil.copytree(saved("ettin"), tmp_path / "headless")
    (headless / "4_Dense/model.safetensors").unlink()
    with pytest.raises(UserError, match="lacks its head's weights"):
        Reranker(headless)


def test_a_template_made_for_pairs_is_used_without_any_other_file(saved, tmp_path):
    folder = shutil.copytree(saved("two words"), tmp_path / "bare")
    (folder / "modules.json").unlink()
    assert Reranker(folder).score(QUERY, DOCUMENTS) == their_scores(folder)


def test_a_layout_with_a_processor_scores_text_as_there(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    tiny_vision.save("gemma3", tmp_path / "base")
    names = {"image_token": "<image>", "boi_token": "<vs>", "eoi_token": "<ve>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base", extra_special_tokens=names)
    tokenizer.bos_token = "[CLS]"
    tokenizer.add_bos_token = True  # the processor puts it before a template that lacks it
    tokenizer.chat_template = TRIMMING
    tokenizer.save_pretrained(tmp_path / "base")
    modules = [Transformer(str(tmp_path / "base"), transformer_task="any-to-any"), LogitScore(300, 301)]
    CrossEncoder(modules=modules).save(str(tmp_path / "saved"), create_model_card=False)
    ours = Reranker(tmp_path / "saved")
    assert ours.spec.template.startswith("[CLS]")
    assert ours.score(QUERY, DOCUMENTS) == their_scores(tmp_path / "saved")


def test_an_embedding_model_is_still_a_plain_base(model, tmp_path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(model("bert"))).save(str(tmp_path), create_model_card=False)
    with pytest.raises(UserError, match="has no trained classifier"):
        Reranker(tmp_path)


def named(folder, tmp_path, name):
    return shutil.copytree(folder, tmp_path / name)


def test_mxbai_answers_1_or_0_after_its_own_prompt(model, tmp_path):
    folder = named(model("qwen2"), tmp_path, "mxbai-rerank-base-v2")
    stock, tokenizer = tiny.stock(folder), transformers.AutoTokenizer.from_pretrained(folder)
    task = (
        "You are a search relevance expert who evaluates how well documents match search queries. For each "
        "query-document pair, carefully analyze the semantic relationship between them, then provide your binary "
        "relevance judgment (0 for not relevant, 1 for relevant).\nRelevance:"
    )
    system = "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    ours = Reranker(folder)
    assert ours.spec.max_length == 8192
    for instruction, asked in ((None, f"query: {QUERY}"), ("Find it", f"instruction: Find it\nquery: {QUERY}")):
        parts = [system + "<|im_start|>user\n", asked, "\n", "document: fish.", "\n", task]
        ids = sum(map(tokenizer.encode, [*parts, "<|im_end|>\n<|im_start|>assistant\n"]), [])
        one, zero = stock(torch.tensor([ids])).logits[0, -1, tokenizer.convert_tokens_to_ids(["1", "0"])].tolist()
        assert ours.score(QUERY, ["fish."], instruction) == pytest.approx([one - zero], abs=1e-4)


def test_a_folder_in_the_hubs_cache_is_known_by_its_models_name(model, tmp_path):
    cached = named(model("qwen3"), tmp_path, f"models--Qwen--Qwen3-Reranker-0.6B/snapshots/{'a' * 40}")
    assert "<Instruct>: " in Reranker(cached).spec.template


@pytest.fixture(scope="module")
def monot5(model, tmp_path_factory):
    folder = named(model("t5"), tmp_path_factory.mktemp("t5"), "monot5-base-msmarco")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["true", "false"])
    tokenizer.save_pretrained(folder)
    return folder


def monot5_scores(folder):
    stock, tokenizer = tiny.stock(folder), transformers.AutoTokenizer.from_pretrained(folder)
    texts = [f"Query: {QUERY} Document: {document} Relevant:" for document in DOCUMENTS]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    first = stock.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]
    true, false = first[:, tokenizer.convert_tokens_to_ids(["true", "false"])].T
    return pytest.approx((true - false).tolist(), abs=1e-4)


def test_monot5_says_true_or_false_first(monot5):
    assert Reranker(monot5).score(QUERY, DOCUMENTS) == monot5_scores(monot5)


def test_rankllama_takes_its_two_prefixes(model, tmp_path):
    base = named(model("llama"), tmp_path, "llama")
    tiny.tokenizer("roberta").save_pretrained(base)  # as Llama's does, it puts a special token before each text
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    stock = peft.get_peft_model(classifier, config).eval()
    stock.save_pretrained(tmp_path / "rankllama-v1-7b-lora-passage")
    written = tmp_path / "rankllama-v1-7b-lora-passage/adapter_config.json"  # PEFT did not name the head at that time
    written.write_text(json.dumps(json.loads(written.read_text()) | {"modules_to_save": None}))
    pairs = [tokenizer(f"query: {QUERY}", f"document: {document}", return_tensors="pt") for document in DOCUMENTS]
    expected = [stock(**pair).logits.item() for pair in pairs]
    ours = Reranker(tmp_path / "rankllama-v1-7b-lora-passage")
    assert ours.score(QUERY, DOCUMENTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_monot5_trains_and_ships(monot5, trained, tmp_path):
    cli.main(["export", str(trained / "monot5/last"), "--out", str(tmp_path)])
    scores = Reranker(trained / "monot5/last").score(QUERY, DOCUMENTS)
    assert scores == monot5_scores(tmp_path)
    assert scores != monot5_scores(monot5)


@pytest.mark.parametrize("architecture", ["JinaForRanking", "JinaVLForRanking", "LayerWiseMiniCPMForCausalLM"])
def test_models_with_heads_of_their_own_are_refused_by_name(architecture, model, tmp_path):
    folder = edited(
        model("qwen3"), tmp_path / "m", "config.json", lambda text: text.replace("Qwen3ForCausalLM", architecture)
    )
    with pytest.raises(UserError, match="(Jina|BGE)'s .* can't score it as its makers do"):
        Reranker(folder)


def test_the_default_length_is_the_models_and_a_cut_is_told(model, tmp_path, capsys):
    def longer(kind, positions):
        def change(text):
            return json.dumps(json.loads(text) | {"max_position_embeddings": positions})

        return edited(model(kind), tmp_path / f"{kind}-{positions}", "config.json", change)

    assert Reranker(longer("modernbert", 4096)).spec.max_length == 4096
    assert Reranker(longer("modernbert", 100_000)).spec.max_length == 8192
    chat_model = Reranker(longer("llama", 100_000))
    chat_model.score(QUERY, ["cat " * 600, "dog " * 100_000, "fish"])
    assert re.search("cut 2 of 3 .* --max-length is 512", capsys.readouterr().out)


# Families that cap or scale their logits, ask their head for its dtype, call it otherwise, or have towers.
ODD = ["gemma2", "granite", "cohere", "falcon_h1", "mamba", "rwkv", "gpt_neox", "gemma3", "gemma4", "qwen3_5"]


@pytest.mark.parametrize("kind", ODD)
def test_yes_and_no_are_the_stock_models_logits(kind, tmp_path):
    folder = families.save(kind, tmp_path)
    ours = Reranker(folder, template=tiny.TEMPLATE)
    stock = reference.scorer(tiny.stock(folder), folder)
    expected = [stock(QUERY, document).item() for document in ("fish", "the red cat")]
    assert ours.spec.scorer == "yes-no"
    assert ours.score(QUERY, ["fish", "the red cat"]) == pytest.approx(expected, abs=1e-4)


def test_a_reranker_whose_prompt_is_unknown_needs_a_template_or_a_scorer(model, tmp_path):
    folder = named(model("llama"), tmp_path, "someones-Reranker")
    with pytest.raises(UserError, match="--template.*--scorer yes-no"):
        Reranker(folder)
    assert Reranker(folder, template=tiny.TEMPLATE).spec.template == tiny.TEMPLATE
    assert Reranker(folder, scorer="yes-no").spec == Reranker(model("llama")).spec


def test_an_instruction_with_no_place_is_refused(model):
    with pytest.raises(UserError, match="--instruction has no use"):
        Reranker(model("bert"), instruction="Find the reply")


OWN_CODE = """
import transformers
from transformers.modeling_outputs import SequenceClassifierOutput

class MeanForSequenceClassification(transformers.LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask, **_):
        states = self.model(input_ids, attention_mask).last_hidden_state * attention_mask[..., None]
        return SequenceClassifierOutput(logits=self.score(states.sum(1) / attention_mask.sum(1, keepdim=True)))
"""


def test_a_classifier_with_code_of_its_own_pools_in_its_own_way(model, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    stock = auto.from_pretrained(model("llama"), num_labels=1, pad_token_id=0)
    stock.config.auto_map = {auto.__name__: "own.MeanForSequenceClassification"}
    stock.save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer("llama")
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    theirs = auto.from_pretrained(tmp_path, trust_remote_code=True)
    expected = [theirs(**tokenizer(QUERY, document, return_tensors="pt")).logits.item() for document in DOCUMENTS]
    assert Reranker(tmp_path, trust_remote_code=True).score(QUERY, DOCUMENTS) == pytest.approx(expected, abs=1e-4)
