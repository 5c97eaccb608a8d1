"""A reranker's part of `zeroloop export`: its template for other tools, and the one-label form of a yes/no scorer."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine import distributed, files, models
from engine.data import pictures
from engine.errors import UserError
from engine.models.export import Job
from engine.rerank import evaluation, templates
from engine.rerank.groups import Group, Item
from engine.rerank.reranker import Reranker
from engine.rerank.tower import moved

import torch
import transformers

_QUERIES = ("how do bees make honey", "what is the capital of France?")
_DOCUMENTS = ("Bees turn nectar into honey.", "Paris is the capital of France", "def add(a, b):\n    return a + b")


def chat_template(spec: templates.Spec) -> str:
    """The template in Jinja, over the `query` and `document` roles of sentence-transformers and vLLM."""
    role = "{{ (messages | selectattr('role', 'eq', '%s') | map(attribute='content') | list%s)[0] }}"
    fields = {name: role % (name, "") for name in ("query", "document")}
    fields |= {
        "instruction": role % ("system", f" + [{json.dumps(spec.instruction, ensure_ascii=False)}]"),
        "break": "",
        "query_pictures": "",
    }
    words = enumerate(templates.FIELD.split(spec.template or ""))
    # Literal text goes in as strings, so that none of it can be read as Jinja.
    return "".join(
        fields[word] if at % 2 else "{{ " + json.dumps(word, ensure_ascii=False) + " }}" for at, word in words
    )


def _one_label(head: Any, rows: tuple[int, ...], into: Any) -> None:
    for name in ("weight", "bias"):
        if (values := getattr(head, name)) is not None:
            if getattr(into, name) is None:
                raise UserError(
                    "this model's classifier has no bias, and its output head has: export without --classifier"
                )
            setattr(into, name, torch.nn.Parameter((values[rows[0]] - (values[rows[1]] if rows[1:] else 0))[None]))


def _as_classifier(model: Any, spec: templates.Spec) -> Any:
    if getattr(config := copy.deepcopy(model.config), "final_logit_softcapping", None):
        raise UserError("this model caps its logits, which a classifier can't: export without --classifier")
    config.num_labels, config.tie_word_embeddings = 1, False
    with torch.device("meta"):
        classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    _one_label(model.get_output_embeddings(), spec.answers, classifier.score)
    return classifier


def _sentence_transformers_files(folder: Path, spec: templates.Spec) -> None:
    """Its default for a causal LM reads the tokens `yes` and `no`; these files name ours."""
    kinds = {"": "base.modules.transformer.Transformer", "1_LogitScore": "cross_encoder.modules.logit_score.LogitScore"}
    modules = [
        {"idx": at, "name": str(at), "path": p, "type": f"sentence_transformers.{k}"}
        for at, (p, k) in enumerate(kinds.items())
    ]
    text = {"method": "forward", "method_output_name": "logits"}
    (folder / "1_LogitScore").mkdir()
    for name, content in {
        "modules.json": modules,
        "1_LogitScore/config.json": dict(zip(("true_token_id", "false_token_id"), spec.answers, strict=False)),
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "activation_fn": "torch.nn.modules.linear.Identity",
        },
        "sentence_bert_config.json": {
            "transformer_task": "text-generation",
            "modality_config": {"text": text, "message": text | {"format": "flat"}},
            "module_output_name": "causal_logits",
        },
    }.items():
        (folder / name).write_text(files.to_json(content))


def _usage(ours: Reranker, causal: bool, stock_ids_agree: bool) -> str:
    """How to load the export, and where other tools would score otherwise."""
    spec, family = ours.spec, ours.builder.family
    usage = "Rank with `engine.rerank.Reranker`" + " or `sentence_transformers.CrossEncoder`" * (not family)
    usage += f". A stock tokenizer call gives other ids where a query is over {ours.builder.query_cap} tokens, "
    usage += f"where a pair is over {spec.max_length}, and where a text holds a special token."
    if not stock_ids_agree:
        usage += " It does for ordinary pairs too, unless the template in zeroloop.json is cut at each {break}."
    if causal and not getattr(ours.source.config.get_text_config(), "rope_parameters", None):
        usage += " Padding on the left moves this model's positions: predict with `batch_size=1`, or use --classifier."
    if family:
        usage += " With transformers alone, fill the template in zeroloop.json, as the chat template is still the base"
        usage += f" model's, and subtract the logits of its answers. {family.advice}"
    if "{instruction}" in (spec.template or ""):
        usage += f" Unless it is given another, the instruction is: {spec.instruction}"
    return usage


def reranker(checkpoint: str, classifier: bool = False, **settings: Any) -> Job:
    ours = Reranker(checkpoint, distributed.alone("cpu"), precision="fp32", fast=False, **settings)
    spec, stock = ours.spec, ours.source.tokenizer.stock
    if classifier and spec.scorer == "vision":
        raise UserError("--classifier is for text models: transformers has no classifier for this family")
    causal = spec.scorer != "cross-encoder" and not classifier
    family = ours.builder.family
    documents = [*map(Item, _DOCUMENTS), *([Item("", (pictures.sample(),))] if family else ())]
    groups = [Group(Item(query), documents, [0.0] * len(documents)) for query in _QUERIES]
    pairs = [(group.query, document) for group in groups for document in documents]
    sequences = [ours.builder.tokens(group, [document])[0] for group in groups for document in documents]

    def stock_ids(query: str, document: str) -> list[int]:
        if not spec.template:
            return stock(query, document)["input_ids"]
        turns = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        return stock.apply_chat_template(turns, chat_template=chat_template(spec), return_dict=True)["input_ids"]

    def finish(model: Any, folder: Path) -> Any:
        saved = spec if causal else replace(spec, scorer="cross-encoder", answers=(), listwise=None, numbers=())
        saved.save(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=settings.get("trust_remote_code")
        )
        tokenizer.model_max_length = spec.max_length
        if spec.template and spec.scorer != "vision":
            # A stock classifier reads the last token that isn't padding, so the template must not end in padding.
            spare = [tokenizer.pad_token_id, *ours.source.tokenizer.special]
            tokenizer.pad_token_id = next(
                (i for i in spare if i not in (None, sequences[0].ids[-1])), tokenizer.eos_token_id
            )
            tokenizer.chat_template, model.config.pad_token_id = chat_template(spec), tokenizer.pad_token_id
        tokenizer.save_pretrained(folder)
        if family:
            family.save_processor(folder, tokenizer)
        if spec.scorer == "yes-no" and classifier:
            model = _as_classifier(model, spec)
        elif spec.scorer == "yes-no":
            _sentence_transformers_files(folder, spec)
        elif spec.scorer == "cross-encoder" and model.config.num_labels == 2:
            last = models.last_layer(model)[1]
            _one_label(last, (1, 0), last)
            model.config.num_labels = 1
        model.config.sentence_transformers = {"activation_fn": "torch.nn.modules.linear.Identity"}  # logits, as here
        return model

    def outputs(folder: Path) -> torch.Tensor:
        kind = "ImageTextToText" if spec.scorer == "vision" else "CausalLM" if causal else "SequenceClassification"
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            folder, trust_remote_code=settings.get("trust_remote_code")
        )
        scores = []
        for (_, document), sequence in zip(pairs, sequences, strict=True):
            inputs = {"input_ids": torch.tensor(sequence.ids)[None]}
            inputs |= {} if sequence.types is None else {"token_type_ids": torch.tensor(sequence.types)[None]}
            if family and document.pictures:
                inputs = moved(family.stock_inputs(inputs["input_ids"], *document.pictures), model.device, model.dtype)
            logits = model(**inputs).logits[0].float()
            scores.append(
                logits[-1, spec.answers[0]] - logits[-1, list(spec.answers[1:])].sum() if causal else logits[0]
            )
        return torch.stack(scores).view(len(_QUERIES), -1)

    plain = family or all(
        stock_ids(query.text, document.text) == sequence.ids.tolist()
        for (query, document), sequence in zip(pairs, sequences, strict=True)
    )
    expected = torch.tensor([scores for _, scores in evaluation.score(ours.scorer, groups, ours.world)])
    return Job(ours.source, ours.scorer.model, expected, outputs, _usage(ours, causal, bool(plain)), finish)
