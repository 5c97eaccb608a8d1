"""How a published reranker takes its input: from sentence-transformers' files, or else from its model card.

Those that only a card describes are known by their names. Their prompts are as their makers document them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.errors import UserError
from engine.models import Source
from engine.models.text import Tokenizer
from engine.rerank.roles import PairTemplate
from engine.rerank.spec import Prompt
from engine.retrieval import pooled, sbert

QWEN3 = Prompt(
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n{break}'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    instruction="Given a web search query, retrieve relevant passages that answer the query",
)
BGE = Prompt(
    "{break}A: {query}{break}\n{break}B: {document}{break}\n{break}{instruction}",
    instruction="Given a query A and a passage B, determine whether the passage contains an answer to the query by "
    "providing a prediction of either 'Yes' or 'No'.",
    answers=("Yes",),
)


def _qwen3(tokenizer: Tokenizer) -> Prompt:
    return QWEN3


def _bge(tokenizer: Tokenizer) -> Prompt:
    return Prompt(f"{tokenizer.stock.bos_token or ''}{BGE.template}", BGE.instruction, BGE.answers)


def _mxbai(tokenizer: Tokenizer) -> Prompt:
    start = (
        "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\n{break}"
    )
    rest = (
        "query: {query}{break}\n{break}document: {document}{break}\n{break}"
        "You are a search relevance expert who evaluates how well documents match search queries. For each "
        "query-document pair, carefully analyze the semantic relationship between them, then provide your binary "
        "relevance judgment (0 for not relevant, 1 for relevant).\nRelevance:<|im_end|>\n<|im_start|>assistant\n"
    )
    return Prompt(start + "instruction: {instruction}\n" + rest, answers=("1", "0"), without_instruction=start + rest)


def _monot5(tokenizer: Tokenizer) -> Prompt:
    return Prompt(_framed(tokenizer, "Query: {query} Document: {document} Relevant:"), answers=("true", "false"))


def _rankllama(tokenizer: Tokenizer) -> Prompt:
    return Prompt(_framed(tokenizer, "query: {query}", "document: {document}"))


def _framed(tokenizer: Tokenizer, *texts: str) -> str:
    """The template that gives the ids of a stock tokenizer's call on one text or on a pair."""
    remaining = iter(texts)
    frame = tokenizer.frames[len(texts)]
    parts = [next(remaining) if token is None else tokenizer.stock.convert_ids_to_tokens(token) for token, _ in frame]
    return "{break}".join(parts)


@dataclass(frozen=True)
class Convention:
    """How one line of published models is used."""

    names: str  # a pattern that finds it in a model's name, in lower case
    prompt: Callable[[Tokenizer], Prompt]
    scorer: str | None = None  # where it is not the one that the model's config suggests


# By the name that --template takes.
CONVENTIONS = {
    "qwen3": Convention("qwen3-reranker", _qwen3),
    "bge": Convention("bge-reranker", _bge),
    "mxbai": Convention("mxbai-rerank-.*v2", _mxbai),
    "monot5": Convention("monot5", _monot5, scorer="yes-no"),
    "rankllama": Convention("rankllama", _rankllama, scorer="cross-encoder"),
}


def name_of(model: str | Path) -> str:
    """What a model is called. The hub's cache keeps its files in `models--OWNER--NAME/snapshots/COMMIT`."""
    folder = Path(model).absolute()
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.split("--", 2)[-1]
    return folder.name


def convention(name: str, source: Source) -> Convention | None:
    """That of the model or adapter called `name`. Encoders have none, though some share a name with a decoder."""
    if not source.is_decoder:
        return None
    return next((known for known in CONVENTIONS.values() if re.search(known.names, name.lower())), None)


# A pattern for the model's name or its architecture, and what such a model does that no scorer of ours does.
_NOT_SERVED = {
    "jinaforranking": "is Jina's reranker v3, which compares embeddings of all the documents within one prompt",
    "jinavlforranking": "is Jina's reranker m0, which scores by a head and a marker token of its own",
    "layerwiseminicpm|costwisegemma": "is one of BGE's layerwise rerankers, which have a head for each layer",
    "duot5": "is duoT5, which compares two documents at a time",
    "rankt5": "is RankT5, which scores by a sentinel token's logit",
    "rank_?(zephyr|vicuna)": "writes out the order of a list of documents",
}


def refuse_if_not_served(name: str, source: Source) -> None:
    """Such a model would load as its backbone, and give scores that are not its own."""
    identity = " ".join([name, *(source.config.architectures or ())]).lower()
    for pattern, cause in _NOT_SERVED.items():
        if re.search(pattern, identity):
            raise UserError(
                f"--model {source.name} {cause}, and zeroloop can't score it as its makers do. To train it as a "
                "plain base model all the same, name a --scorer"
            )


@dataclass(frozen=True)
class Description:
    """What a model's files say about how it scores. By default, nothing."""

    scorer: str | None = None
    answers: tuple[int, ...] = ()
    head: tuple[dict[str, Any], ...] = ()
    max_length: int | None = None
    chat: PairTemplate | None = None  # None: a pair goes in the tokenizer's own frame
    default_prompt: str = ""  # a system message, or without a chat template the start of the query

    def prompt(self) -> Prompt:
        """How a pair goes into the model."""
        if self.chat is None:
            return Prompt(None, query_prefix=self.default_prompt)
        return self.chat.as_prompt(self.default_prompt)


def describe(source: Source) -> Description | None:
    """What the model's files say, or None where they don't describe a reranker, as an embedder's don't."""
    if sbert.model_type(source.folder) != sbert.RERANKER:
        chat = _pair_template(source, None, {})
        return Description(chat=chat) if chat and chat.is_made_for_pairs() else None
    with sbert.refusing(f"--model {source.name} can't be scored as in sentence-transformers"):
        pipeline = sbert.read(source.folder, (sbert.CLASSIFIER, sbert.CAUSAL, sbert.MULTIMODAL, sbert.BACKBONE))
        return _describe_pipeline(source, pipeline)


def _describe_pipeline(source: Source, pipeline: sbert.Pipeline) -> Description:
    settings = pipeline.transformer
    if pipeline.tokenizer_options:
        raise UserError(f"it calls its tokenizer with {', '.join(sorted(pipeline.tokenizer_options))}")
    if settings.get("do_lower_case") and source.tokenizer.text("The") != source.tokenizer.text("the"):
        raise UserError("it sets do_lower_case, which its tokenizer does not: load it there and save it again")

    chat = None
    modalities = settings.get("modality_config")
    if modalities is None or "message" in modalities:
        message_format = modalities["message"].get("format") if modalities else None
        chat = _pair_template(source, message_format, pipeline.chat_options)
    if chat and "image" in (modalities or ()):  # a processor adds these, where a tokenizer trusts the template
        chat = replace(chat, leading=source.tokenizer.leading())

    return replace(
        _describe_head(pipeline),
        max_length=pipeline.forced_length(as_messages=True) or settings.get("max_seq_length"),
        chat=chat,
        default_prompt=pipeline.prompts.get(pipeline.model_config.get("default_prompt_name", ""), ""),
    )


def _pair_template(source: Source, message_format: str | None, options: Mapping[str, Any]) -> PairTemplate | None:
    """Where the files name no format for a message's content, it is the one that works."""
    if not sbert.model_chat_template(source):
        return None
    flat = PairTemplate(source, structured=False, options=options)
    if message_format == "flat" or (message_format != "structured" and flat.takes_pairs()):
        return flat
    return replace(flat, structured=True)


def _describe_head(pipeline: sbert.Pipeline) -> Description:
    task = pipeline.task
    kinds = [module.type for module in pipeline.chain]
    if task is sbert.CLASSIFIER and not kinds:
        return Description("cross-encoder")
    if task in (sbert.CAUSAL, sbert.MULTIMODAL) and kinds == ["LogitScore"]:
        yes = pipeline.chain[0].config["true_token_id"]
        no = pipeline.chain[0].config.get("false_token_id")
        return Description("yes-no", answers=(yes,) if no is None else (yes, no))
    if task is not sbert.BACKBONE or kinds.count("Pooling") != 1:
        raise UserError(f"zeroloop does not run a {task.name} transformer followed by {', '.join(kinds) or 'nothing'}")
    head = pipeline.head("scores")
    if pooled.labels(head) not in (1, 2):
        raise UserError(f"it has {pooled.labels(head)} labels, and a reranker needs 1 or 2")
    return Description("cross-encoder", head=head)
