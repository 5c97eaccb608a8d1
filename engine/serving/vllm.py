"""Serving an export with vLLM."""

import json
import shlex
from dataclasses import replace

from engine.models.text import Tokenizer
from engine.rerank.export import changes_logits
from engine.rerank.roles import chat_template
from engine.rerank.spec import Spec
from engine.serving.exported import DOCUMENTS, CannotServe, Embedding, Exported, Instructions, ask_chat_model, curl

from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

TEMPLATE_FILE = "vllm_score_template.jinja"
_PORT = 8000
_ENCODERS = ("bert", "roberta", "xlm-roberta", "modernbert")


def _serve(model: Exported, *options: str) -> list[str]:
    consent = ["--trust-remote-code"] if model.config.get("auto_map") else []
    # Left to itself, vLLM runs fp32 weights in 16 bits.
    serve = f"vllm serve . --host 127.0.0.1 --port {_PORT} --dtype {model.dtype}"
    return [" \\\n    ".join([serve, *options, *consent])]


def instructions(model: Exported) -> Instructions:
    """Writes the score template beside the model, where it has one."""
    is_decoder = model.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
    if not model.reranker and not model.embedding:
        return Instructions(_serve(model), ask_chat_model(_PORT, model))
    if not is_decoder and model.model_type not in _ENCODERS:
        raise CannotServe(f"It has no implementation of its own that scores or embeds with {model.model_type}.")
    if model.embedding:
        return _embedder(model, model.embedding)
    assert model.reranker
    return _reranker(model, model.reranker)


def _embedder(model: Exported, embedding: Embedding) -> Instructions:
    embedding.pooling(may_follow=("Dense", "Normalize"))
    start = _serve(model, f"--runner pooling --max-model-len {embedding.max_length}")
    body = {"input": embedding.texts, "truncate_prompt_tokens": embedding.max_length}
    return Instructions(start, curl(_PORT, "/v1/embeddings", body), embedding.note)


def _reranker(model: Exported, spec: Spec) -> Instructions:
    if spec.head or spec.scorer == "vision":
        raise CannotServe("It would not build this reranker's head or input as it was trained.")
    options = [f"--runner pooling --max-model-len {spec.max_length}"]
    body = {"query": model.query, "documents": DOCUMENTS, "use_activation": False}
    note = "The scores are logits. To have long documents cut and not refused, add `max_tokens_per_doc` to the request."
    if spec.answers:
        options.append(f"--convert classify --hf-overrides {shlex.quote(_head_of_answers(model, spec))}")
    if spec.template:
        unframed = _without_frame(spec, model.tokenizer)
        (model.folder / TEMPLATE_FILE).write_text(chat_template(unframed or spec), encoding="utf-8")
        options.append(f"--chat-template {TEMPLATE_FILE}")
        if not unframed:
            body["add_special_tokens"] = False
            note += (
                " Every request must turn `add_special_tokens` off, or the model gets tokens that it never saw there."
            )
    return Instructions(_serve(model, *options), curl(_PORT, "/rerank", body), note + model.query_note)


def _head_of_answers(model: Exported, spec: Spec) -> str:
    """The settings by which vLLM makes a classifier from the output head's rows for yes and no."""
    if changes_logits(model.config.get("text_config", model.config)):
        raise CannotServe("It would not cap or scale the logits of yes and no, as this model does.")
    no_then_yes = model.tokenizer.convert_ids_to_tokens(list(reversed(spec.answers)))
    method = "from_2_way_softmax" if len(spec.answers) == 2 else "no_post_processing"
    return json.dumps({"classifier_from_token": no_then_yes, "method": method})


def _without_frame(spec: Spec, tokenizer: PreTrainedTokenizerBase) -> Spec | None:
    """The spec whose template lacks the first tokens, which vLLM has the tokenizer add. None if the ids then differ."""
    leading = Tokenizer(tokenizer).leading()
    unframed = replace(
        spec,
        template=spec.template and spec.template.removeprefix(leading),
        without_instruction=spec.without_instruction and spec.without_instruction.removeprefix(leading),
    )

    def ids(of: Spec, add_special_tokens: bool) -> list[int]:
        turns = [{"role": "query", "content": "a query"}, {"role": "document", "content": "a document"}]
        text = tokenizer.apply_chat_template(turns, chat_template=chat_template(of), tokenize=False)
        return tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]

    return unframed if ids(unframed, True) == ids(spec, False) else None
