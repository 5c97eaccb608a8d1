"""A reranker's part of `zeroloop export`: its input for other tools, and the one-label form of a yes/no scorer."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.config import Options
from engine.data import pictures
from engine.errors import UserError
from engine.models import card, on_disk
from engine.models.export import Job
from engine.packing import Tokens, padding_id
from engine.rerank import evaluation, layouts, scorers, templates
from engine.rerank.reranker import Reranker
from engine.rerank.roles import chat_template
from engine.rerank.spec import Spec
from engine.rerank.tower import moved
from engine.retrieval import pooled
from engine.retrieval.groups import Group, Item

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

_QUERIES = ("how do bees make honey", "what is the capital of France?")
_DOCUMENTS = ("Bees turn nectar into honey.", "Paris is the capital of France", "def add(a, b):\n    return a + b")
# Settings by which some families cap or scale the logits of their output head, and not those of their classifier.
_ON_LOGITS = ("final_logit_softcapping", "logits_soft_cap", "logit_scale", "logits_scaling", "lm_head_multiplier")


def is_reranker(checkpoint: Path) -> bool:
    """Whether it is a reranker of ours, or anyone's adapter for a classifier."""
    return bool(templates.saved_spec(checkpoint)) or templates.is_classifiers_adapter(checkpoint)


def changes_logits(text_config: Mapping[str, Any]) -> bool:
    """Whether a model with these settings caps or scales what its output head gives."""
    return any(text_config.get(name) not in (None, 1) for name in _ON_LOGITS)


def reranker(checkpoint: str, classifier: bool = False, **settings: Any) -> Job:
    """The export of a reranker. With `classifier`, a yes/no scorer becomes a sequence classifier with one label.

    `settings` are those of `Reranker`.
    """
    ours = _MayBeLarge(checkpoint, distributed.alone("cpu"), precision="fp32", fast=False, **settings)
    export = _Export(ours, classifier, bool(settings.get("trust_remote_code")))
    return Job(ours.source, ours.scorer.model, export.expected(), export.outputs, export.usage(), export.finish)


class _MayBeLarge(Reranker):
    """Its weights stay on disk where they would not fit in memory."""

    def _load_base(self, cfg: Options) -> PreTrainedModel:
        with on_disk.in_fp32(self.source, cfg.quantize) as readable:
            return scorers.load_base(readable, self.spec, cfg)


class _Export:
    """One reranker on its way out, with a few pairs on which it is checked."""

    def __init__(self, ours: Reranker, classifier: bool, trust_remote_code: bool) -> None:
        self.ours = ours
        self.trust_remote_code = trust_remote_code
        self.family = ours.builder.family
        self.is_seq2seq = ours.spec.scorer == "yes-no" and ours.source.config.is_encoder_decoder
        self.converts = classifier and ours.spec.scorer != "cross-encoder"
        if self.converts and (self.family or self.is_seq2seq):
            raise UserError("--classifier is for causal text models: transformers has no such classifier for this one")
        self.spec = ours.spec  # of the exported model
        if self.converts:
            self.spec = replace(ours.spec, scorer="cross-encoder", answers=(), listwise=None, numbers=())

        self.documents = [Item(text) for text in _DOCUMENTS]
        if self.family:
            self.documents.append(Item("", (pictures.sample(),)))
        self.groups = [Group(Item(query), self.documents, [0.0] * len(self.documents)) for query in _QUERIES]

    @property
    def _suits_sentence_transformers(self) -> bool:
        return not self.family and not self.is_seq2seq

    def _sequence(self, group: Group, document: Item) -> Tokens:
        sequence, _ = self.ours.builder.tokens(group, [document])
        return sequence

    def expected(self) -> Tensor:
        """The checkpoint's scores, as [queries, documents]."""
        return torch.tensor([scores for _, scores in evaluation.score(self.ours.scorer, self.groups, self.ours.world)])

    def finish(self, model: PreTrainedModel, folder: Path) -> PreTrainedModel:
        """Write all but the model's own weights and config, and return the model to save."""
        self.spec.save(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        tokenizer.model_max_length = self.spec.max_length
        if self._suits_sentence_transformers:
            if self.spec.template:
                tokenizer.chat_template = chat_template(self.spec)
                (folder / "chat_template.json").unlink(missing_ok=True)  # a processor would prefer the base model's
            if self.ours.source.is_decoder:
                self._choose_padding(model, tokenizer)
        tokenizer.save_pretrained(folder)
        if self.family:
            self.family.save_processor(folder, tokenizer)

        head = None
        if self.spec.head:  # it goes into folders of its own
            head = model.get_submodule(pooled.ATTRIBUTE)
            delattr(model, pooled.ATTRIBUTE)
        elif self.converts:
            model = _as_classifier(model, self.ours.spec)
        elif self.spec.scorer == "cross-encoder" and model.config.num_labels == 2:
            _, last_layer = models.last_layer(model)
            _subtract_rows(last_layer, (1, 0), into=last_layer)
            model.config.num_labels = 1
        if self._suits_sentence_transformers:
            layouts.write(folder, self.spec, head)
            model.config.sentence_transformers = {"activation_fn": layouts.IDENTITY}  # for its versions before 6
        return model

    def _choose_padding(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """Other tools pad their batches. A stock classifier then reads the last token that is not padding."""
        config = model.config.get_text_config()
        was_trained_so = self.ours.spec.scorer == "cross-encoder" and not self.spec.head
        if was_trained_so and padding_id(config) is not None:
            tokenizer.pad_token_id = config.pad_token_id
            return
        last = self._sequence(self.groups[0], self.documents[0]).ids[-1]
        spare = [tokenizer.pad_token_id, *self.ours.source.tokenizer.special]
        pad = next((token for token in spare if token not in (None, last)), tokenizer.eos_token_id)
        tokenizer.pad_token_id = pad
        config.pad_token_id = pad
        model.config.pad_token_id = pad

    def outputs(self, folder: Path) -> Tensor:
        """The scores of the model in `folder` as stock transformers loads it, as [queries, documents]."""
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        auto = scorers.auto_class(config, self.spec)
        model = models.pretrained(auto, folder, trust_remote_code=self.trust_remote_code)
        head = layouts.load_head(folder, self.spec.head) if self.spec.head else None
        scores = [[self._score(model, head, group, doc) for doc in self.documents] for group in self.groups]
        return torch.tensor(scores)

    def _score(self, model: PreTrainedModel, head: pooled.Head | None, group: Group, document: Item) -> float:
        sequence = self._sequence(group, document)
        inputs = {"input_ids": torch.tensor(sequence.ids)[None]}
        if sequence.types is not None:
            inputs["token_type_ids"] = torch.tensor(sequence.types)[None]
        if self.family and document.pictures:
            stock_inputs = self.family.stock_inputs(inputs["input_ids"], *document.pictures)
            inputs = moved(stock_inputs, model.device, model.dtype)
        if self.is_seq2seq:
            inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]])

        output = model(**inputs)
        if head is not None:
            read = torch.tensor(sequence.read)
            logits = head(output.last_hidden_state[0, read], pooled.Stretches(torch.tensor([len(read)]), read))
            return float(scorers.relevance(logits))
        if self.spec.scorer == "cross-encoder":
            return float(output.logits[0, 0])
        yes, *no = output.logits[0, -1, list(self.spec.answers)].tolist()
        return yes - sum(no)

    def _stock_ids_agree(self) -> bool:
        """Whether a template that is tokenised in one go, as other tools do it, gives our ids for ordinary pairs."""
        if not self.spec.template or self.family:
            return True
        stock = self.ours.source.tokenizer.stock
        template = chat_template(self.spec)
        for group in self.groups:
            for document in self.documents:
                turns = [{"role": "query", "content": group.query.text}, {"role": "document", "content": document.text}]
                theirs = stock.apply_chat_template(turns, chat_template=template, return_dict=True)["input_ids"]
                if theirs != self._sequence(group, document).ids.tolist():
                    return False
        return True

    def usage(self) -> str:
        """How to load the export, and where other tools would score otherwise."""
        spec = self.spec
        also = " or `sentence_transformers.CrossEncoder`" if self._suits_sentence_transformers else ""
        cuts = f", and may where a pair is over {spec.max_length} tokens"
        if spec.caps_every_query:
            cuts += f" or a query over {self.ours.builder.query_cap}"
        elif spec.stock_truncation and not spec.template:  # which is the tokenizer's own longest_first
            cuts = ""
        sentences = [
            f"Rank with `engine.rerank.Reranker`{also}.",
            f"A stock tokenizer call gives other ids where a text holds a special token{cuts}.",
        ]
        if not self._stock_ids_agree():
            sentences.append(
                "It does for ordinary pairs too, unless the template in zeroloop.json is cut at each {break}."
            )
        has_rotary_positions = getattr(self.ours.source.config.get_text_config(), "rope_parameters", None)
        if spec.scorer == "yes-no" and not self.is_seq2seq and not has_rotary_positions:
            sentences.append(
                "Padding on the left moves this model's positions: predict with `batch_size=1`, or use --classifier."
            )
        if not self._suits_sentence_transformers:
            sentences.append(
                "With transformers alone, fill the template in zeroloop.json, as any chat template is still the base "
                "model's, and subtract the logits of its answers."
            )
        if self.family:
            sentences.append(self.family.advice)
        if spec.head and pooled.labels(spec.head) == 2:
            sentences.append(
                "Its head gives two logits, as the base model's does: the score is the second less the first."
            )
        usage = " ".join(sentences)
        if "{instruction}" in (spec.template or "") and spec.instruction:
            usage += f" Unless it is given another, the instruction is:\n\n{card.block(spec.instruction)}"
        return usage


def _subtract_rows(layer: nn.Linear, rows: tuple[int, ...], into: nn.Linear) -> None:
    """Make `into` give one logit: that of the first of `rows` in `layer`, less that of the second if there is one."""
    if layer.bias is not None and into.bias is None:
        raise UserError("this model's classifier has no bias, and its output head has: export without --classifier")
    first, *second = rows

    def difference(values: Tensor) -> nn.Parameter:
        return nn.Parameter((values[first] - values[second].sum(dim=0))[None])

    if layer.bias is not None:
        into.bias = difference(layer.bias)
    into.weight = difference(layer.weight)


def _as_classifier(model: PreTrainedModel, spec: Spec) -> PreTrainedModel:
    config = copy.deepcopy(model.config)
    if changes_logits(config.get_text_config().to_dict()):
        raise UserError("this model caps or scales its logits, and a classifier does not: export without --classifier")
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(f"transformers has no classifier for {config.model_type}: export without --classifier")
    config.num_labels = 1
    config.tie_word_embeddings = False
    with torch.device("meta"):
        classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    _, last_layer = models.last_layer(classifier)
    _subtract_rows(model.get_output_embeddings(), spec.answers, into=last_layer)
    return classifier
