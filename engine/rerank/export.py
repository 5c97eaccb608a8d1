"""A reranker's part of `zeroloop export`: its input for other tools, and the one-label form of a yes/no scorer."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.checkpoint import probe as live
from engine.data import pictures
from engine.errors import UserError
from engine.models import card, export
from engine.models.spec_file import read_json
from engine.packing import Tokens, padding_id
from engine.rerank import evaluation, scorers, templates
from engine.rerank.model import relevance
from engine.rerank.reranker import Reranker
from engine.rerank.roles import chat_template
from engine.rerank.spec import Spec
from engine.rerank.vision.tower import moved
from engine.retrieval import pooled, probe, sbert
from engine.retrieval.groups import Group, Item

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

_IDENTITY = "torch.nn.modules.linear.Identity"
# Settings by which some families cap or scale the logits of their output head, and not those of their classifier.
_ON_LOGITS = ("final_logit_softcapping", "logits_soft_cap", "logit_scale", "logits_scaling", "lm_head_multiplier")
_SCORES_NORM = 8.0  # of a few usual scores. One near 0 is a difference of large terms, and is rounded as those are


def is_reranker(folder: Path) -> bool:
    """Whether it holds a reranker of ours, anyone's adapter for a classifier, or a classifier with one label."""
    if templates.saved_spec(folder) or templates.is_classifiers_adapter(folder):
        return True
    config = read_json(folder / "config.json")
    return "ForSequenceClassification" in str(config.get("architectures")) and len(config.get("id2label", ())) == 1


def changes_logits(text_config: Mapping[str, Any]) -> bool:
    """Whether a model with these settings caps or scales what its output head gives."""
    return any(text_config.get(name) not in (None, 1) for name in _ON_LOGITS)


def job(
    checkpoint: str | Path, classifier: bool = False, for_onnx: Sequence[Group] = (), **settings: Any
) -> export.Job:
    """The export of a reranker. With `classifier`, a yes/no scorer becomes a sequence classifier with one label.

    `for_onnx` has the candidates to check it on, if it is to have ONNX graphs. `settings` are those of `Reranker`.
    """
    ours = Reranker(checkpoint, distributed.alone("cpu"), for_export=True, **export.EXACT, **settings)
    if for_onnx and ours.spec.scorer != "cross-encoder":
        if ours.builder.family or ours.source.config.is_encoder_decoder:
            raise UserError("--onnx is for cross-encoders and embedders, and not for monoT5 or a scorer of pictures")
        if not classifier:
            raise UserError("--onnx takes a yes/no scorer only as a classifier: give --classifier too")
    trust_remote_code = bool(settings.get("trust_remote_code"))
    writer = _Writer(ours, classifier, trust_remote_code)
    shown = [Item("", (pictures.sample(),))] if ours.builder.family else []
    checked = _Probe(ours, writer.spec, for_onnx or probe.samples(*shown), trust_remote_code)
    repeat = partial(live.outputs, ours.scorer)
    return export.Job(ours.source, ours.scorer.model, checked, writer.usage(), writer.finish, repeat, _SCORES_NORM)


class _Probe(probe.RetrievalProbe):
    """A sequence for each pair. `spec` is that of the exported model."""

    def __init__(self, ours: Reranker, spec: Spec, groups: Sequence[Group], trust_remote_code: bool) -> None:
        self.spec = spec
        self.family = ours.builder.family
        self.groups = groups
        self.documents = [doc for group in groups for doc in group.docs]
        self.sequences = [ours.builder.tokens(group, [doc])[0] for group in groups for doc in group.docs]
        scored = evaluation.score(ours.scorer, groups, ours.world)
        self.rows = torch.tensor([score for _, scores in scored for score in scores])
        self.auto_class = scorers.auto_class(ours.source, spec)
        self.head = spec.head
        self.trust_remote_code = trust_remote_code

    def stock_inputs(self, at: int, model: PreTrainedModel) -> dict[str, Tensor]:
        inputs = super().stock_inputs(at, model)
        shown = self.documents[at].pictures
        if self.family and shown:
            inputs = moved(self.family.stock_inputs(inputs["input_ids"], *shown), model.device, model.dtype)
        if self.spec.scorer == "yes-no" and model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]])
        return inputs

    def row(self, output: Tensor) -> Tensor:
        if self.spec.scorer == "cross-encoder":
            return relevance(output[None])[0]
        logits = output[-1, list(self.spec.answers)].float()
        return logits[0] - logits[1:].sum()

    def scores(self, rows: Tensor) -> list[Tensor]:
        return list(rows.split([len(group.docs) for group in self.groups]))


class _Writer:
    """Writes the files with which other tools score as we do, and says where they would not."""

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

    @property
    def _suits_sentence_transformers(self) -> bool:
        return not self.family and not self.is_seq2seq

    def _sequence(self, group: Group, document: Item) -> Tokens:
        sequence, _ = self.ours.builder.tokens(group, [document])
        return sequence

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
            sbert.write(folder, _pipeline(self.spec), head)
            model.config.sentence_transformers = {"activation_fn": _IDENTITY}  # for its versions before 6
        return model

    def _choose_padding(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """Other tools pad their batches. A stock classifier then reads the last token that is not padding."""
        config = model.config.get_text_config()
        was_trained_so = self.ours.spec.scorer == "cross-encoder" and not self.spec.head
        if was_trained_so and padding_id(config) is not None:
            tokenizer.pad_token_id = config.pad_token_id
            return
        sample = probe.samples()[0]
        last = self._sequence(sample, sample.docs[0]).ids[-1]
        spare = [tokenizer.pad_token_id, *self.ours.source.tokenizer.special]
        pad = next((token for token in spare if token not in (None, last)), tokenizer.eos_token_id)
        tokenizer.pad_token_id = pad
        config.pad_token_id = pad
        model.config.pad_token_id = pad

    def _stock_ids_agree(self) -> bool:
        """Whether a template that is tokenised in one go, as other tools do it, gives our ids for ordinary pairs."""
        if not self.spec.template or self.family:
            return True
        stock = self.ours.source.tokenizer.stock
        template = chat_template(self.spec)
        for group in probe.samples():
            for document in group.docs:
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


def _pipeline(spec: Spec) -> sbert.Pipeline:
    """What makes sentence-transformers give our scores, which are logits."""
    if spec.head:
        task = sbert.BACKBONE
        chain = [sbert.Module(**layer) for layer in spec.head]
    elif spec.answers:
        task = sbert.CAUSAL
        chain = [sbert.Module("LogitScore", dict(zip(("true_token_id", "false_token_id"), spec.answers, strict=False)))]
    else:
        task = sbert.CLASSIFIER
        chain = []
    settings = {"transformer_task": task.name, **task.calls("flat" if spec.template else None)}
    settings["max_seq_length"] = spec.max_length  # text-embeddings-inference refuses the file without it
    model_config: dict[str, Any] = {"model_type": sbert.RERANKER, "activation_fn": _IDENTITY}
    if spec.query_prefix:
        model_config |= {"prompts": {"query": spec.query_prefix}, "default_prompt_name": "query"}
    return sbert.Pipeline(task, settings, chain, model_config)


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
