"""How a query and a document become a model's input: the settings that are saved with the weights."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from engine import files, log
from engine.config import POSITIVE, Settings, dashed, flag
from engine.errors import UserError
from engine.models import Source

from transformers.models.auto import modeling_auto

FILE = "zeroloop.json"
FIELD = re.compile(r"\{(instruction|query|query_pictures|documents?|break)\}")  # any other brace is text
_INSTRUCTION = "Judge whether the document answers the query."
_WHICH = "Which document answers the query best? Say its number."
# The pointwise prompt, its answers, and the listwise prompt. Text models have the query first, where a
# group shares it. SmolVLM ranks at chance unless the query's words follow the pictures.
_DEFAULTS = {
    "text": (
        "{instruction} Say yes or no.\nQuery: {query}\nDocument: {document}",
        ("yes", "no"),
        _WHICH + "\nQuery: {query}{documents}",
    ),
    "vision": (
        "{query_pictures}Document: {document}\nQuery: {query}\n{instruction} Say yes or no.",
        ("Yes", "No"),
        "{query_pictures}{documents}\nQuery: {query}\n" + _WHICH,
    ),
}
# Template, default instruction and answers, as each model's makers document them. At {break} they tokenise anew.
BUILT_IN = {
    "qwen3": (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n{break}'
        "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "Given a web search query, retrieve relevant passages that answer the query",
        ("yes", "no"),
    ),
    "bge": (
        "{break}A: {query}{break}\n{break}B: {document}{break}\n{break}{instruction}",
        "Given a query A and a passage B, determine whether the passage contains an answer to the query by "
        "providing a prediction of either 'Yes' or 'No'.",
        ("Yes",),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Scoring(Settings):
    scorer: Literal["auto", "cross-encoder", "yes-no", "vision"] = flag("auto", "auto: by the model's config.")
    template: str | None = flag(None, "qwen3, bge, or a text or file with {query} and {document}. None: by the model.")
    instruction: str | None = flag(None, "Fills {instruction} for rows that have none.")
    answers: tuple[str, ...] = flag((), "The words for yes and no; one word alone scores by its logit.")
    max_query_length: int | None = flag(None, "Longest query. None: half of what the template leaves.", POSITIVE)
    image_tokens: int | None = flag(None, "Token budget of a picture, which is resized to fit.", POSITIVE)
    image_cache_gb: float = flag(10.0, "Disk space for a frozen vision tower's features.", POSITIVE, free=True)

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"template": self.template and _text(self.template)}


def _text(template: str) -> str:
    return (
        files.read_text(template, "--template") if template not in BUILT_IN and os.path.isfile(template) else template
    )


@dataclass(frozen=True)
class Spec:
    """All that decides the token ids. Training, evaluation, scoring and export build their inputs from it."""

    scorer: str
    max_length: int
    template: str | None = None  # None: the tokenizer's own frame for a pair
    instruction: str = ""
    answers: tuple[int, ...] = ()  # token ids of yes and no
    listwise: str | None = None
    numbers: tuple[int, ...] = ()  # token ids of 1 to 5
    max_query_length: int | None = None
    image_tokens: int | None = None

    @property
    def fingerprint(self) -> str:
        return files.digest({name: value for name, value in vars(self).items() if value})[:16]

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(files.to_json({"task": "rerank", **asdict(self)}))


def saved_spec(folder: Path | None) -> dict[str, Any]:
    saved = json.loads((folder / FILE).read_bytes()) if folder and (folder / FILE).exists() else {}
    return (
        {k: tuple(v) if isinstance(v, list) else v for k, v in saved.items() if k != "task"}
        if saved.get("task") == "rerank"
        else {}
    )


def _kind(config: Any) -> str:
    architecture = (config.architectures or [""])[0]
    if hasattr(config, "vision_config"):
        return "vision"
    decoder = (
        architecture.endswith("ForCausalLM") or architecture in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    )
    return "yes-no" if decoder else "cross-encoder"


def _as_chat(source: Source, body: str, vision: bool) -> str:
    """`body` as a user's turn in the model's chat template, or as plain text where it has none."""
    stock, legacy = source.tokenizer.stock, source.folder / "chat_template.json"
    chat = stock.chat_template or (json.loads(legacy.read_bytes())["chat_template"] if legacy.exists() else None)
    if not chat:
        return source.tokenizer.leading() + body + "\nAnswer:"
    turn = {"role": "user", "content": [{"type": "text", "text": body}] if vision else body}
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    return stock.apply_chat_template([turn], chat_template=chat if isinstance(chat, str) else None, **options)


def _token(source: Source, template: str, word: str) -> int | None:
    """The one token that says `word` right after the template."""
    tail = FIELD.split(template)[-1]
    glued = not tail or tail[-1].isspace() or any(tail.endswith(token) for token in source.tokenizer.special.values())
    before, after = (source.tokenizer.markup(text)[0] for text in (tail, tail + word if glued else f"{tail} {word}"))
    one = len(after) == len(before) + 1 and after[:-1] == before and after[-1] != source.tokenizer.stock.unk_token_id
    return after[-1] if one else None


def _template(asked: str) -> str:
    fields = FIELD.findall(text := _text(asked))
    if fields.count("query") != 1 or fields.count("document") != 1 or "documents" in fields:
        raise UserError(f"--template must be {' or '.join(BUILT_IN)}, or hold {{query}} and {{document}} once each")
    return text


def choose(cfg: Any, source: Source, adapter_spec: dict[str, Any] | None = None, common: str | None = None) -> Spec:
    """Flags win over the settings saved with an adapter or a model, and those over what the model suggests.

    An instruction that is `common` to all training rows becomes the default, so that it is shipped with the weights.
    """
    spec, native = adapter_spec or saved_spec(source.folder), _kind(source.config)
    scorer = spec.get("scorer", native) if cfg.scorer == "auto" else cfg.scorer
    if scorer != native and (scorer, native) != ("cross-encoder", "yes-no"):
        raise UserError(f"--scorer {scorer} does not suit {source.name}, which is a {native} model")
    spec = dict(spec) if spec.get("scorer") == scorer else {"scorer": scorer}
    suits = {"template": source.is_decoder, "answers": scorer != "cross-encoder", "image_tokens": scorer == "vision"}
    for idle in (key for key in suits if getattr(cfg, key) and not suits[key]):
        raise UserError(f"{dashed(idle)} has no use with {source.name} as a {scorer} scorer")
    words, (pointwise, usual_words, listed) = cfg.answers, _DEFAULTS["vision" if scorer == "vision" else "text"]
    known = re.search("(qwen3|bge)-reranker", Path(source.name).name.lower()) if source.is_decoder else None
    if cfg.template or ((known or native != "cross-encoder") and not spec.get("template")):
        name: Any = cfg.template or (known[1] if known else None)
        if name in BUILT_IN:
            template, instruction, default_words = BUILT_IN[name]
            template = (source.tokenizer.stock.bos_token or "") * (name == "bge") + template
        else:
            template = _template(name) if name else _as_chat(source, pointwise, scorer == "vision")
            instruction, default_words = _INSTRUCTION, ("yes", "no") if name else usual_words
        spec |= {"template": template, "instruction": instruction}
        words = words or default_words
    if scorer != "cross-encoder":
        if words:
            spec["answers"] = tuple(_token(source, spec["template"], word) for word in words)
            if None in spec["answers"] or len(words) > 2 or len(set(spec["answers"])) < len(words):
                raise UserError(f"--answers must be one or two words that are one token each, unlike {' '.join(words)}")
        if not spec.get("listwise"):
            base = _as_chat(source, listed, scorer == "vision")
            for listwise in (base, base + " "):  # many tokenizers keep a digit apart from the space before it
                if None not in (numbers := tuple(_token(source, listwise, digit) for digit in "12345")):
                    spec |= {"listwise": listwise, "numbers": numbers}
                    break
    spec["max_length"] = source.max_length(
        cfg.max_length or spec.get("max_length"), 2048 if scorer == "vision" else 512
    )
    asked = {name: getattr(cfg, name) for name in ("instruction", "max_query_length", "image_tokens")}
    if "{instruction}" in (spec.get("template") or ""):
        spec["instruction"] = common or spec["instruction"]
    elif cfg.instruction or common:
        log.warn("the model's input has no {instruction}, so instructions are not used")
    return Spec(**spec | {name: value for name, value in asked.items() if value is not None})
