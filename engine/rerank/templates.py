"""Choosing a model's `Spec`: from the flags, from what was saved with the weights, and from what its makers say."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from engine import files, log
from engine.config import POSITIVE, Settings, flag
from engine.config.model import read_peft_config
from engine.errors import UserError
from engine.models import Source
from engine.rerank import published, vision
from engine.rerank.published import CONVENTIONS, Convention, Description
from engine.rerank.spec import FIELD, Prompt, Spec, saved_spec
from engine.retrieval import sbert

from transformers.models.auto import modeling_auto

_LONGEST_DEFAULT = 8192  # some rerankers state the 128k positions of their base model, and were trained on far fewer
_CHAT_MODEL_LENGTH = 512
_PICTURE_LENGTH = 2048

_INSTRUCTION = "Judge whether the document answers the query."
_WHICH = "Which document answers the query best? Say its number."


@dataclass(frozen=True)
class _Questions:
    """What is asked of a model that was not made for reranking."""

    pointwise: str
    answers: tuple[str, str]
    listwise: str


# The query comes first, where a group shares it.
_ABOUT_TEXT = _Questions(
    pointwise="{instruction} Say yes or no.\nQuery: {query}\nDocument: {document}",
    answers=("yes", "no"),
    listwise=_WHICH + "\nQuery: {query}{documents}",
)
# SmolVLM ranks at chance unless the query's words follow the pictures.
_ABOUT_PICTURES = _Questions(
    pointwise="{query_pictures}Document: {document}\nQuery: {query}\n{instruction} Say yes or no.",
    answers=("Yes", "No"),
    listwise="{query_pictures}{documents}\nQuery: {query}\n" + _WHICH,
)


@dataclass(frozen=True, kw_only=True)
class Scoring(Settings):
    """How a query and a document are put to the model."""

    scorer: Literal["auto", "cross-encoder", "yes-no", "vision"] = flag("auto", "auto: by the model and the data.")
    template: str | None = flag(
        None, f"{', '.join(CONVENTIONS)}, or a text or file with {{query}} and {{document}}. None: by the model."
    )
    instruction: str | None = flag(None, "Fills {instruction} for rows that have none.")
    answers: tuple[str, ...] = flag((), "The words for yes and no; one word alone scores by its logit.")
    max_query_length: int | None = flag(None, "Longest query. None: only a pair that is too long is cut.", POSITIVE)
    image_tokens: int | None = flag(None, "Token budget of a picture, which is resized to fit.", POSITIVE)
    image_cache_gb: float = flag(10.0, "Disk space for a frozen vision tower's features.", POSITIVE, free=True)

    def resolved(self) -> dict[str, Any]:
        """A run is saved with the text of a template's file."""
        return super().resolved() | {"template": self.template and _text(self.template)}


def choose(
    cfg: Scoring,
    source: Source,
    adapter_spec: dict[str, Any] | None = None,
    common: str | None = None,
    *,
    pictures: bool = False,
    adapter: str | Path | None = None,
) -> Spec:
    """Flags win over the settings saved with an adapter or a model, and those over what the model's makers say.

    An instruction that is `common` to all training rows becomes the default, so that it is shipped with the weights.
    `pictures` says whether the data has any. Someone else's `adapter` may tell by its name and its task how it scores.
    """
    saved = adapter_spec or saved_spec(source.folder)
    is_saved_whole = "max_length" in saved and cfg.scorer in ("auto", saved["scorer"])
    if is_saved_whole:
        spec = _with_flagged_prompt(Spec(**saved), cfg, source)
    else:
        spec = _new_spec(cfg, source, saved.get("scorer"), pictures, adapter)

    max_length = source.max_length(getattr(cfg, "max_length", None), spec.max_length)  # a flag of `Model`
    takes_instruction = "{instruction}" in (spec.template or "")
    if not takes_instruction and cfg.instruction and not is_saved_whole:
        raise UserError(f"--instruction has no use, as the input of {source.name} has no {{instruction}}: leave it out")
    if not takes_instruction and (cfg.instruction or common):
        log.warn("the model's input has no {instruction}, so instructions are not used")
    if takes_instruction and common:
        spec = replace(spec, instruction=common)
    return replace(
        spec,
        max_length=max_length,
        instruction=spec.instruction if cfg.instruction is None else cfg.instruction,
        max_query_length=cfg.max_query_length or spec.max_query_length,
        image_tokens=cfg.image_tokens or spec.image_tokens,
    )


def _with_flagged_prompt(saved: Spec, cfg: Scoring, source: Source) -> Spec:
    _refuse_idle_flags(cfg, source, saved.scorer)
    if not cfg.template:
        return _with_answers(saved, source, cfg.answers)
    prompt = _flagged_prompt(cfg.template, source)
    if prompt.template == saved.template:  # its own flag again, which must not undo the instruction that it had
        return _with_answers(saved, source, cfg.answers)
    return _with_answers(_with_prompt(saved, prompt), source, cfg.answers or prompt.answers)


def _new_spec(
    cfg: Scoring, source: Source, saved_scorer: str | None, pictures: bool, adapter: str | Path | None
) -> Spec:
    """The spec of a model that comes with none of ours."""
    name = " ".join(published.name_of(path) for path in (adapter, source.name) if path)
    if cfg.scorer == "auto":
        published.refuse_if_not_served(name, source)
    is_classifier = adapter is not None and is_classifiers_adapter(Path(adapter))
    described = published.describe(source)
    if is_classifier and described and described.head:  # the adapter brings a head of its own
        described = None
    convention = CONVENTIONS.get(cfg.template or "") or published.convention(name, source)

    suitable = _suitable_scorers(source, described, pictures)
    wishes = [saved_scorer, "cross-encoder" if is_classifier else None, convention and convention.scorer]
    scorer = next(wish for wish in (*wishes, *suitable) if wish in suitable) if cfg.scorer == "auto" else cfg.scorer
    if scorer not in suitable:
        raise UserError(f"--scorer {scorer} does not suit {source.name}, which is a {suitable[0]} model")
    _refuse_idle_flags(cfg, source, scorer)

    is_reranker = bool(described or convention) or not source.is_causal_lm
    spec = Spec(
        scorer, _default_length(source, described, scorer, is_reranker), spares_query=True, stock_truncation=True
    )
    if described:
        spec = replace(spec, head=described.head)
    is_known = cfg.template or described or convention or saved_scorer
    if source.is_decoder and "rerank" in name.lower() and not is_known and cfg.scorer == "auto":
        raise UserError(
            f"{adapter or source.name} is named like a reranker, and its files don't say how it takes a pair: give its "
            f"model card's input as --template. To use it as a plain model all the same, give --scorer {scorer}"
        )
    prompt = _first_prompt(cfg, source, scorer, described, convention)
    spec = _with_prompt(spec, prompt)
    if scorer == "cross-encoder":
        return spec
    if described and described.answers and not cfg.answers and cfg.template not in CONVENTIONS:
        spec = replace(spec, answers=described.answers)
    else:
        spec = _with_answers(spec, source, cfg.answers or prompt.answers)
    return _with_listwise(spec, source)


def is_classifiers_adapter(folder: Path) -> bool:
    """Whether `folder` holds an adapter with a head that classifies sequences, other than a tuned prompt."""
    if not (folder / "adapter_config.json").is_file():
        return False
    config = read_peft_config(folder)
    return config.task_type == "SEQ_CLS" and not config.is_prompt_learning


def _suitable_scorers(source: Source, described: Description | None, pictures: bool) -> list[str]:
    """The scorers that the model's weights allow, the usual one first."""
    config = source.config
    if described and described.scorer == "cross-encoder":
        return ["cross-encoder"]
    if not source.is_causal_lm:
        generates = config.is_encoder_decoder and not source.has_classifier
        return ["cross-encoder", "yes-no"] if generates else ["cross-encoder"]
    if getattr(config, "vision_config", None) is None:
        return ["yes-no", "cross-encoder"]
    is_made_for_text = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if pictures or (config.model_type in vision.FAMILIES and not is_made_for_text):
        return ["vision", "yes-no", "cross-encoder"]
    return ["yes-no", "vision", "cross-encoder"]


def _refuse_idle_flags(cfg: Scoring, source: Source, scorer: str) -> None:
    def refusal(name: str) -> UserError:
        return UserError(f"{name} has no use with {source.name} as a {scorer} scorer")

    if cfg.template and not source.is_decoder and not sbert.model_chat_template(source):
        raise refusal("--template")
    if cfg.answers and scorer == "cross-encoder":
        raise refusal("--answers")
    if cfg.image_tokens and scorer != "vision":
        raise refusal("--image-tokens")


def _default_length(source: Source, described: Description | None, scorer: str, is_reranker: bool) -> int:
    """A reranker or an encoder keeps the length that it was made for. A chat model's says nothing about this task."""
    if not is_reranker:
        return _PICTURE_LENGTH if scorer == "vision" else _CHAT_MODEL_LENGTH
    if described and described.max_length:
        return min(described.max_length, _LONGEST_DEFAULT)
    return min(source.tokenizer.stock.model_max_length, _LONGEST_DEFAULT)


def _first_prompt(
    cfg: Scoring, source: Source, scorer: str, described: Description | None, convention: Convention | None
) -> Prompt:
    """That of the first source that has one: the flag, the model's files, its name, or our own question."""
    by_name = convention.prompt(source.tokenizer) if convention else None

    def with_its_answers(prompt: Prompt) -> Prompt:
        return replace(prompt, answers=by_name.answers) if by_name else prompt

    if cfg.template:
        return with_its_answers(_flagged_prompt(cfg.template, source))
    if described:
        return with_its_answers(described.prompt())
    if by_name:
        return by_name
    if source.config.is_encoder_decoder and scorer == "yes-no":
        return CONVENTIONS["monot5"].prompt(source.tokenizer)
    if not source.is_causal_lm:
        return Prompt(None)
    questions = _questions(scorer)
    template = _as_chat(source, questions.pointwise, scorer)
    if template is None:
        raise UserError(f"the chat template of {source.name} does not show a user's message: give --template")
    return Prompt(template, _INSTRUCTION, questions.answers)


def _text(template: str) -> str:
    """What `--template` stands for: a convention's name, or a template."""
    is_file = template not in CONVENTIONS and os.path.isfile(template)
    return files.read_text(template, "--template") if is_file else template


def _flagged_prompt(asked: str, source: Source) -> Prompt:
    if asked in CONVENTIONS:
        return CONVENTIONS[asked].prompt(source.tokenizer)
    template = _text(asked)
    fields = FIELD.findall(template)
    if fields.count("query") != 1 or fields.count("document") != 1 or "documents" in fields:
        raise UserError(
            f"--template must be one of {', '.join(CONVENTIONS)}, or hold {{query}} and {{document}} once each"
        )
    return Prompt(template, _INSTRUCTION)


def _questions(scorer: str) -> _Questions:
    return _ABOUT_PICTURES if scorer == "vision" else _ABOUT_TEXT


def _as_chat(source: Source, body: str, scorer: str) -> str | None:
    """`body` as a user's turn in the model's chat template, or as plain text where it has none.

    None where the template has no place for a user's turn.
    """
    if not sbert.model_chat_template(source):
        return source.tokenizer.leading() + body + "\nAnswer:"
    options = {"add_generation_prompt": True, "enable_thinking": False}
    for structured in (scorer == "vision", True):  # some templates for pictures take nothing but a list of parts
        rendered = sbert.ChatTemplate(source, structured, options).render({"user": body})
        if body in rendered:
            return rendered
    return None


def _with_prompt(spec: Spec, prompt: Prompt) -> Spec:
    return replace(
        spec,
        template=prompt.template,
        instruction=prompt.instruction,
        without_instruction=prompt.without_instruction,
        trimmed=prompt.trimmed,
        query_prefix=prompt.query_prefix,
    )


def _with_answers(spec: Spec, source: Source, words: tuple[str, ...]) -> Spec:
    if spec.scorer == "cross-encoder" or not words:
        return spec
    answers = _tokens(source, spec.template or "", words)
    if answers is None or len(words) > 2 or len(set(answers)) < len(words):
        raise UserError(f"--answers must be one or two words that are one token each, unlike {' '.join(words)}")
    return replace(spec, answers=answers)


def _with_listwise(spec: Spec, source: Source) -> Spec:
    """Add the prompt that lists documents, where the model can be asked for a number."""
    listing = _as_chat(source, _questions(spec.scorer).listwise, spec.scorer)
    if listing is None or source.config.is_encoder_decoder:
        return spec
    for template in (listing, listing + " "):  # many tokenizers keep a digit apart from the space before it
        numbers = _tokens(source, template, tuple("12345"))
        if numbers:
            return replace(spec, listwise=template, numbers=numbers)
    return spec


def _tokens(source: Source, template: str, words: tuple[str, ...]) -> tuple[int, ...] | None:
    """For each word, the one token that says it right after the template. None if any takes more, or is unknown."""
    tokenizer = source.tokenizer
    ending = "" if source.config.is_encoder_decoder else FIELD.split(template)[-1]  # a decoder starts afresh
    needs_space = ending and not ending[-1].isspace() and not ending.endswith(tuple(tokenizer.special.values()))
    before, _ = tokenizer.markup(ending)
    tokens = []
    for word in words:
        after, _ = tokenizer.markup(f"{ending} {word}" if needs_space else ending + word)
        if len(after) != len(before) + 1 or after[:-1] != before or after[-1] == tokenizer.stock.unk_token_id:
            return None
        tokens.append(after[-1])
    return tuple(tokens)
