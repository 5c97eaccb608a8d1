"""Serving an export with llama.cpp, whose checkout has the scripts that make its GGUF files."""

from engine import files
from engine.models.spec_file import read_json
from engine.rerank.spec import FIELD, Spec
from engine.serving.exported import DOCUMENTS, CannotServe, Embedding, Exported, Instructions, ask_chat_model, curl

TEMPLATE_FILE = "llama_cpp_rerank_template.json"
_PORT = 8080
_RERANKERS = ("roberta", "xlm-roberta", "modernbert")
_EMBEDDERS = (*_RERANKERS, "bert", "distilbert", "qwen3")
_POOLING = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}  # left to itself, the converter writes 16 bits
_CHECKOUT = (
    "`$LLAMA_CPP` is a checkout of https://github.com/ggml-org/llama.cpp (tested: commit f5e6915c2), since packaged "
    "builds lack the converter. Install its Python requirements apart: they pin another torch and transformers."
)


def _convert(model: Exported, to: str = "model.gguf") -> str:
    return f'python "$LLAMA_CPP/convert_hf_to_gguf.py" . --outtype {_TYPES[model.dtype]} --outfile {to}'


def _serve(*options: str) -> str:
    return " ".join([f"llama-server --model model.gguf --host 127.0.0.1 --port {_PORT}", *options])


def _in_one_batch(tokens: int) -> str:
    """A sequence that is pooled can't be spread over batches, which hold 512 tokens unless they are told otherwise."""
    return f"\\\n    --ctx-size {tokens} --batch-size {tokens} --ubatch-size {tokens}"


def instructions(model: Exported) -> Instructions:
    """Writes a yes/no scorer's template beside the model."""
    if model.embedding:
        return _embedder(model, model.embedding)
    if model.reranker:
        return _reranker(model, model.reranker)
    start = [_convert(model), _serve("--jinja", *_stop_options(model))]
    return Instructions(start, ask_chat_model(_PORT, model), _CHECKOUT)


def _stop_options(model: Exported) -> list[str]:
    """It stops at the tokenizer's end of text and at two more tokens, whatever generation_config.json says."""
    ends = read_json(model.folder / "generation_config.json").get("eos_token_id")
    others = [token for token in ends if token != model.tokenizer.eos_token_id] if isinstance(ends, list) else []
    newest_first = reversed(others)  # those of the trained template were added last
    settings = [
        f"tokenizer.ggml.{kind}_token_id=int:{token}" for kind, token in zip(("eot", "eom"), newest_first, strict=False)
    ]
    return [f"\\\n    --override-kv {','.join(settings)}"] if settings else []


def _embedder(model: Exported, embedding: Embedding) -> Instructions:
    if model.model_type not in _EMBEDDERS:
        raise CannotServe(f"It is not known to embed with {model.model_type} as sentence-transformers does.")
    serve = _serve(f"--embeddings --pooling {_POOLING[embedding.pooling()]}", _in_one_batch(embedding.max_length))
    ask = curl(_PORT, "/v1/embeddings", {"input": embedding.texts, "embd_normalize": 2 if embedding.normalises else -1})
    note = f"{_CHECKOUT} The server refuses a text of over {embedding.max_length} tokens. {embedding.note}"
    return Instructions([_convert(model), serve], ask, note.strip())


def _reranker(model: Exported, spec: Spec) -> Instructions:
    serve = _serve("--reranking", _in_one_batch(spec.max_length))
    ask = curl(_PORT, "/rerank", {"query": model.query, "documents": DOCUMENTS})
    note = f"{_CHECKOUT} The server refuses a pair of over {spec.max_length} tokens.{model.query_note}"
    if model.model_type == "qwen3":
        start = [*_convert_with_our_template(model, spec), serve]
        return Instructions(start, ask, f"{note} The scores are the sigmoid of the logits that were evaluated.")
    if model.model_type == "bert":
        raise CannotServe("It would run, with other scores: it leaves out BERT's pooler and the document's token type.")
    if model.config.get("classifier_pooling") == "cls":
        raise CannotServe("Some builds, such as 9222, would pool by the mean where this model reads the first token.")
    if model.model_type not in _RERANKERS or spec.template or spec.head:
        raise CannotServe("It reranks only with a classifier on RoBERTa, XLM-RoBERTa or ModernBERT, or with Qwen3.")
    return Instructions([_convert(model), serve], ask, f"{note} The scores are logits.")


def _convert_with_our_template(model: Exported, spec: Spec) -> list[str]:
    """The converter makes a head from the rows of yes and no, and stores a fixed prompt, which ours then replaces."""
    if list(spec.answers) != model.tokenizer.convert_tokens_to_ids(["yes", "no"]):
        raise CannotServe("It scores Qwen3 only by the words yes and no, and from an export without --classifier.")
    templates = [{"name": "rerank", "template": _template(spec)}]
    (model.folder / TEMPLATE_FILE).write_text(files.to_json({"chat_template": templates}), encoding="utf-8")
    return [
        "# Qwen3-Reranker: the converter makes a reranker only where it finds these words in this README.",
        _convert(model, "fixed-prompt.gguf"),
        'python "$LLAMA_CPP/gguf-py/gguf/scripts/gguf_new_metadata.py" fixed-prompt.gguf model.gguf \\\n'
        f"    --chat-template-config {TEMPLATE_FILE} --force",
    ]


def _template(spec: Spec) -> str:
    """Ours with its instruction filled in. llama.cpp has the fields {query} and {document}, and no others."""
    if "{query}" in spec.instruction or "{document}" in spec.instruction:
        raise CannotServe("It would fill in the braces in this model's instruction.")
    is_bare = not spec.instruction and spec.without_instruction is not None
    template = (spec.without_instruction if is_bare else spec.template) or ""
    instruction = spec.instruction.strip() if "instruction" in spec.trimmed else spec.instruction
    fillings = {"instruction": instruction, "query": "{query}", "document": "{document}"}
    return FIELD.sub(lambda field: fillings.get(field[1], ""), template)
