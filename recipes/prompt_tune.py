"""Tune a prompt for T5 or BART (text to text) or BERT (classification), and save it as a plain PEFT adapter.

With no flags it teaches MiniLM, a small BERT, to tell the docstrings of classes from those of functions.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import batches, checkpoint, distributed, models, optim, schedule
from engine.config import JUDGES, POSITIVE, Options, flag, flags, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.prompts import data, evaluation, kinds
from engine.prompts.model import Prompted

import deepspeed
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification


@dataclass(frozen=True, kw_only=True)
class Config(kinds.Prompting, Options):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("sentence-transformers/all-MiniLM-L6-v2", "A Hugging Face name or a folder.", path=True)
    label_words: tuple[str, ...] = flag((), "Text to text: a word for each class in sorted order, or LABEL=WORD.")
    max_target_length: int = flag(64, "Longest target, and longest generated text.", POSITIVE)
    metrics: tuple[str, ...] = flag((), "accuracy, f1, mcc, exact_match, or FILE.py:FUNCTION.", free=JUDGES)


def build_model(cfg: Config, source: models.Source, encoder: data.Encoder, earlier: kinds.Earlier, adapter: Any) -> Any:
    if encoder.to_text:
        model = models.load(source, cfg, AutoModelForSeq2SeqLM)
    else:
        model = models.load(source, cfg, AutoModelForSequenceClassification, encoder.classes)
    model = kinds.attach(model, cfg, source, earlier, adapter)
    return models.ready(Prompted(model, encoder, distributed.start().device), cfg)


def rates(cfg: Config, source: models.Source) -> tuple[float | None, dict[str, float | None]]:
    """The default rate, and the rates that differ from --lr. T5's embeddings are hundreds of times BERT's in size."""
    if cfg.full:
        return None, {}
    default = 3.0 if "t5" in source.config.model_type and not cfg.pretrained_prompts else 0.01
    gentle = (cfg.lr or default) * 0.01 / default  # for weights whose size does not follow the embeddings'
    return default, {"vectors": None, "gain": None, "shift": None, "*": gentle}


def main(cfg: Config) -> Path:
    world = distributed.start(cfg)
    for name in cfg.metrics:
        evaluation.find(name)
    train, dev = data.load(cfg, world)
    source = models.fetch(cfg, world)
    default_lr, own_rates = rates(cfg, source)
    cfg = resolve(cfg, source, world, default_lr)
    encoder = data.Encoder(source, train.facts["classes"], cfg)
    if cfg.dry_run:
        encoder.show(train[0])
        return run_path(cfg)

    plan, earlier = schedule.plan(len(train), vars(cfg)), world.on_main(lambda: kinds.Earlier(cfg, source.width))
    fixed = {"data": train, "base model": source, "input format": encoder, "set of earlier prompts": earlier}
    with checkpoint.Run(cfg, world, plan, fixed, dev, extras=[encoder.save, earlier.save]) as run:
        model = build_model(cfg, source, encoder, earlier, lora.starting_adapter(run))
        adamw = optim.adamw(model, cfg, own_rates)
        engine, optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=adamw, config=deepspeed_config(cfg, model)
        )
        done = run.resume(engine)

        def evaluate_and_save() -> None:
            if run.evaluation_due:
                run.record(evaluation.evaluate(engine, dev, cfg, world, run.stop.check))
            run.save_if_due()

        evaluate_and_save()
        for step in batches.steps(plan, lambda index, epoch: train[index], encoder, cfg, world, done):
            total = torch.zeros((), device=world.device)
            for batch in step.micro_batches:
                loss = engine(**model.collate(batch)) * step.scale
                engine.backward(loss, scale_wrt_gas=False)
                total += loss.detach()
            optim.set_lr(optimizer, step.lr_factor)
            engine.step()
            run.log(step, total)
            evaluate_and_save()
        run.finish()
    return run.path


if __name__ == "__main__":
    flags.run(main, Config)
