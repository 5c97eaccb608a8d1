"""Train a reranker with LoRA: a cross-encoder, a causal LM that says yes or no, or a vision-language model.

With no flags it trains MiniLM on code search over Python's standard library.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import batches, checkpoint, distributed, models, optim, schedule
from engine.config import flag, flags, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.packing import Packer
from engine.rerank import evaluation, groups, losses, scorers, templates, training
from engine.rerank.inputs import InputBuilder
from engine.rerank.options import Reranking

import deepspeed
import torch


@dataclass(frozen=True, kw_only=True)
class Config(Reranking):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("cross-encoder/ms-marco-MiniLM-L6-v2", "A Hugging Face name or a folder.", path=True)


def build_model(cfg: Config, source: models.Source, builder: InputBuilder, adapter: lora.Adapter | None) -> Any:
    model = scorers.load_base(source, builder.spec, cfg)  # already partitioned under ZeRO-3
    model = lora.attach(model, cfg, adapter, *scorers.parts(model, builder, cfg))
    return models.ready(scorers.wrap(model, builder, cfg), cfg)


def loss(cfg: Config, scores: torch.Tensor, batch: training.Batch, top_grade: float) -> torch.Tensor:
    """One value for each group."""
    if cfg.loss == "kl":
        distilled = losses.kl(scores, batch.teacher, batch.offsets, cfg.temperature)
        return distilled + cfg.label_weight * losses.softmax(scores, batch.labels, batch.offsets)
    if cfg.loss == "bce":
        return losses.bce(scores, batch.labels / max(top_grade, 1), batch.offsets)
    targets = batch.teacher if cfg.loss in ("mse", "margin-mse") else batch.labels
    return losses.LOSSES[cfg.loss].function(scores, targets, batch.offsets)


def main(cfg: Config) -> Path:
    world = distributed.start(cfg)
    train, dev = groups.load(cfg, world, losses.LOSSES[cfg.loss].needs, cfg.loss)
    source = models.fetch(cfg, world)
    saved = world.on_main(lambda: templates.saved_spec(checkpoint.origin(cfg)))
    spec = templates.choose(cfg, source, saved, train.instruction)
    cfg = resolve(cfg, source, world, max_length=spec.max_length)
    packer = Packer(source.config, cfg.fast, world.device)
    builder = InputBuilder(source, spec, packer, cfg.micro_tokens, losses.LOSSES[cfg.loss].pointwise)
    for data in (train, *dev.values()):
        builder.check(data, cfg.listwise if data is train else cfg.score_listwise)
    if cfg.dry_run:
        builder.show(train[0])
        return run_path(cfg)

    def read(index: int, epoch: int) -> groups.Group:
        return groups.draw(train[index], cfg.group_size, cfg.listwise, cfg.seed, epoch, index)

    plan = schedule.plan(len(train), vars(cfg))
    fixed = {"data": train, "base model": source, "input format": spec}
    with checkpoint.Run(cfg, world, plan, fixed, dev, extras=[spec.save]) as run:
        model = build_model(cfg, source, builder, lora.starting_adapter(run))
        adamw = optim.adamw(model, cfg, scorers.rates(builder, cfg))
        engine, optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=adamw, config=deepspeed_config(cfg, model)
        )
        done = run.resume(engine)

        def evaluate_and_save() -> None:
            if run.evaluation_due:
                run.record(evaluation.evaluate(engine, dev, cfg, world, run.stop.check))
            run.save_if_due()

        evaluate_and_save()
        for step in batches.steps(plan, read, builder, cfg, world, done, train.is_text_only):
            total = torch.zeros((), device=world.device)
            for batch in training.micro_batches(engine, step):
                scores = batch.complete(engine(**batch.inputs))
                value = (loss(cfg, scores, batch, train.rows.facts["top_grade"]) * batch.weights).sum() * step.scale
                engine.backward(value, scale_wrt_gas=False)
                total += value.detach()
            optim.set_lr(optimizer, step.lr_factor)
            engine.step()
            run.log(step, total)
            evaluate_and_save()
        run.finish()
    return run.path


if __name__ == "__main__":
    flags.run(main, Config)
