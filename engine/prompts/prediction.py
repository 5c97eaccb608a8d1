"""A tuned prompt's predictions: a `label` with every class's `probabilities`, or a generated `answer`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from engine import batches, log, models
from engine.data.index import Builder, Rows
from engine.models import spec_file
from engine.prompts import kinds, reading
from engine.prompts.data import Encoded, Encoder
from engine.prompts.model import Prompted
from engine.prompts.options import PromptTuning

from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification


class Predictor:
    """For a checkpoint of prompt_tune.py, with a prompt or trained in full."""

    names = reading.NAMES

    def __init__(self, checkpoint: str, **loading: Any) -> None:
        self.saved = models.open_checkpoint(checkpoint, models.Inference, fast=False, **loading)
        spec = spec_file.read(self.saved.folder, "prompt")
        settings: dict[str, Any] = {name: spec[name] for name in ("max_length", "max_target_length") if name in spec}
        if self.saved.adapter:
            settings["n_tokens"] = self.saved.adapter.config.num_virtual_tokens
        for name in ("label_words", "max_target_length"):
            if name in self.saved.trained_with:
                settings[name] = self.saved.trained_with[name]
        if "label_words" not in settings and spec["label_words"] != spec["classes"]:  # a copy without its manifest
            settings["label_words"] = spec["label_words"]
        self.cfg = PromptTuning(**vars(self.saved.cfg) | settings, full=self.saved.adapter is None)
        self.encoder = Encoder(self.saved.source, spec["classes"], self.cfg)

    def read(self, record: dict[str, Any] | list[Any], place: str, builder: Builder) -> dict[str, list[str]]:
        """One text or two."""
        texts = reading.texts_alone(record, self.encoder.classes)
        builder.recognised(place.rpartition(":")[0], "two texts" if len(texts) > 1 else "a text")
        return {"texts": texts}

    def _load(self) -> Prompted:
        source = self.saved.source
        adapter = self.saved.adapter
        if self.encoder.to_text:
            model = models.load(source, self.cfg, AutoModelForSeq2SeqLM)
        else:
            in_the_adapter = (adapter.config.modules_to_save or ()) if adapter else ()
            auto = AutoModelForSequenceClassification
            model = models.load(source, self.cfg, auto, self.encoder.classes, read_elsewhere=in_the_adapter)
        if adapter:
            model = kinds.attach_saved(model, self.cfg, source, adapter)
        device = self.saved.world.device
        return Prompted(model, self.encoder, device).to(device).eval()

    def _predictions(self, model: Prompted, batch: batches.MicroBatch[Encoded]) -> list[dict[str, Any]]:
        arguments = model.collate(batch)
        classes = self.encoder.classes
        if not classes:
            written = model(**arguments).tolist()
            answers = self.encoder.tokenizer.stock.batch_decode(written, skip_special_tokens=True)
            return [{"answer": answer} for answer in answers]
        logits = model.class_logits(arguments["inputs"]).float().cpu()
        return [
            {
                "label": classes[int(own.argmax())],
                "probabilities": dict(zip(classes, own.softmax(0).tolist(), strict=True)),
            }
            for own in logits
        ]

    def predict(self, inputs: Sequence[Any], rows: Rows) -> Iterator[dict[str, Any]]:
        """As in the run's evaluation."""
        model = self._load()
        counts = Counter[str]()

        def forward(batch: batches.MicroBatch[Encoded]) -> list[dict[str, Any]]:
            for piece in batch.pieces:
                counts.update(piece.counts)
            return self._predictions(model, batch)

        budget = self.saved.token_budget(on_cpu=4096)
        for _, (prediction,) in batches.predict(model, inputs, self.encoder, forward, budget, self.saved.world):
            yield prediction
        if counts["rows cut"]:
            log.warn(
                f"{counts['rows cut']:,} rows were cut to the run's --max-length, {self.encoder.max_length} tokens"
            )
