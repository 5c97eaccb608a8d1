"""Fine-tune a chat model with LoRA, on messages, ShareGPT, Alpaca, prompt/completion or plain text.

With no flags it teaches SmolLM2-135M to write the docstrings of Python's standard library.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import batches, checkpoint, distributed, models, optim, schedule
from engine.config import POSITIVE, Lora, Options, flag, flags, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.errors import UserError
from engine.models import lora
from engine.packing import Packer
from engine.sft import chat, formats
from engine.sft.model import LanguageModel, evaluate

import deepspeed
import torch
from transformers import AutoModelForCausalLM


@dataclass(frozen=True, kw_only=True)
class Config(Lora, Options):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "A Hugging Face name or a folder.", path=True)
    batch_size: int = flag(8, "Examples per optimizer step, over all ranks.", POSITIVE)
    chat_template: str | None = flag(None, "A Jinja file to use instead of the model's own.", path=True)


def build_model(cfg: Config, source: models.Source, encoder: chat.Encoder, adapter: lora.Adapter | None) -> Any:
    model = models.load(source, cfg, AutoModelForCausalLM)  # already partitioned under ZeRO-3
    return models.ready(LanguageModel(lora.attach(model, cfg, adapter), encoder), cfg)


def main(cfg: Config) -> Path:
    world = distributed.start(cfg)
    source = models.fetch(cfg, world)
    renderer = chat.Renderer(source.tokenizer, cfg.chat_template)
    train, dev = formats.load(cfg, world, renderer)
    cfg = resolve(cfg, source, world, max_length=2048, cpu_tokens=384)
    encoder = chat.Encoder(renderer, Packer(source.config, cfg.fast, world.device), cfg.max_length)
    if not any(encoder.encode(row)[0].weight for row in train):
        raise UserError(f"every row is cut to nothing at {encoder.max_length} tokens: raise --max-length")
    if cfg.dry_run:
        encoder.show(train[0])
        return run_path(cfg)

    plan = schedule.plan(len(train), vars(cfg))
    fixed = {"data": train, "base model": source, "input format": encoder}
    with checkpoint.Run(cfg, world, plan, fixed, dev, extras=[renderer.save]) as run:
        model = build_model(cfg, source, encoder, lora.starting_adapter(run))
        adamw = optim.adamw(model, cfg)
        engine, optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=adamw, config=deepspeed_config(cfg, model)
        )
        done = run.resume(engine)

        def evaluate_and_save() -> None:
            if run.evaluation_due:
                run.record(evaluate(engine, dev, cfg, world, run.stop.check))
            run.save_if_due()

        evaluate_and_save()
        for step in batches.steps(plan, lambda index, epoch: train[index], encoder, cfg, world, done):
            total = torch.zeros((), device=world.device)
            for batch in step.micro_batches:
                loss = engine(**model.collate(batch))[0] * step.scale  # the mean over the mega-batch's taught tokens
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
