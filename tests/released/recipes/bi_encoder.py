"""Train a bi-encoder."""

from dataclasses import dataclass

from engine import batches, checkpoint, distributed, flags, freeze, lora, models, schedule
from engine.config import Options, flag, resolve, run_path
from engine.ds_config import deepspeed_config
from engine.packing import Packer, Tokens
from engine.rerank import evaluation, groups, losses

import deepspeed
import numpy as np
import torch
from transformers import AutoModel


@dataclass(frozen=True, kw_only=True)
class Config(lora.Lora, groups.Lookup, Options):
    model: str = flag("sentence-transformers/all-MiniLM-L6-v2", "A Hugging Face name or a folder.", path=True)
    temperature: float = flag(0.05, "Divides the cosines.")


class BiEncoder(torch.nn.Module):
    def __init__(self, model, tokenizer, packer, max_length):
        super().__init__()
        self.model, self.tokenizer, self.packer, self.max_length = model, tokenizer, packer, max_length
        packer.install(models.base(model))

    def cost(self, group):
        return sum(len(doc.text) for doc in group.docs) / 4

    def encode(self, group):
        texts = [self.tokenizer.framed([item.text], self.max_length)[0] for item in (group.query, *group.docs)]
        sequences = [Tokens(np.array(ids), read=np.array([0])) for ids in texts]
        shape = self.packer.shape(sequences)
        return [batches.Piece((sequences, group.labels), shape, counts={"tokens": sum(map(len, texts))})]

    def forward(self, *, pieces):
        inputs, read = self.packer.collate([sequence for piece in pieces for sequence in piece.data[0]])
        vectors = torch.nn.functional.normalize(self.model(**inputs).last_hidden_state[read].float())
        return torch.cat([one[1:] @ one[0] for one in vectors.split([len(piece.data[0]) for piece in pieces])])


def evaluate(engine, dev, cfg, world):
    def forward(batch):
        scores = engine(pieces=batch.pieces).split([len(piece.data[1]) for piece in batch.pieces])
        return [part.tolist() for part in scores]

    values = {}
    for name, rows in dev.items():
        metrics = evaluation.Metrics()
        for group, (scores,) in batches.predict(engine, rows, engine.module, forward, cfg.micro_tokens, world):
            metrics.add(group, scores)
        values |= {f"{name}/{key}": value for key, value in metrics.result(name).items()}
    return values


def main(cfg):
    world = distributed.start(cfg)
    train, dev = groups.load(cfg, world, losses.LOSSES["softmax"].needs, "softmax")
    source = models.fetch(cfg, world)
    cfg = resolve(cfg, source, world, max_length=128)
    if cfg.dry_run:
        return run_path(cfg)
    plan = schedule.plan(len(train), vars(cfg))
    with checkpoint.Run(cfg, world, plan, {"data": train, "base model": source}, dev) as run:
        adapted = lora.attach(models.load(source, cfg, AutoModel), cfg, lora.starting_adapter(run))
        packer = Packer(source.config, cfg.fast, world.device)
        model = models.ready(BiEncoder(adapted, source.tokenizer, packer, cfg.max_length), cfg)
        adamw, config = freeze.adamw(model, cfg), deepspeed_config(cfg, model)
        engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=adamw, config=config)
        done = run.resume(engine)

        def evaluate_and_save():
            if run.evaluation_due:
                run.record(evaluate(engine, dev, cfg, world))
            run.save_if_due()

        evaluate_and_save()
        for step in batches.steps(plan, lambda index, epoch: train[index], model, cfg, world, done):
            total = 0
            for batch in step.micro_batches:
                scores, labels = engine(pieces=batch.pieces), [piece.data[1] for piece in batch.pieces]
                offsets = np.cumsum([0, *map(len, labels)]).tolist()
                each = losses.softmax(scores / cfg.temperature, scores.new_tensor(sum(labels, [])), offsets)
                loss = each @ scores.new_tensor([piece.weight for piece in batch.pieces])
                engine.backward(loss * step.scale, scale_wrt_gas=False)
                total += loss.detach() * step.scale
            freeze.set_lr(optimizer, step.lr_factor)
            engine.step()
            run.log(step, total)
            evaluate_and_save()
        run.finish()
    return run.path


if __name__ == "__main__":
    flags.run(main, Config)
