"""The other tools, set up to train on the same steps as our recipes."""

import random
import tempfile
from typing import Any

from benchmarks.common import CUDA, DTYPE
from engine import distributed
from engine.data import pictures
from engine.models import lora
from engine.rerank import templates
from engine.sampler import MegaBatchSampler

import peft
import torch
import transformers

ONE_TILE = {"size": {"longest_edge": 512}, "do_image_splitting": False}  # for SmolVLM's processor: 64 tokens, as ours


def in_our_order(rows: list[Any], batch_size: int, seed: int = 0) -> list[list[Any]]:
    return [[rows[at] for at in batch] for batch in MegaBatchSampler(len(rows), batch_size, seed)]


def arguments(batch_size: int, micro: int, lr: float, seed: int = 0, **more: Any) -> dict[str, Any]:
    """Trainer's settings: fused AdamW, no recomputation, and nothing logged or saved."""
    return {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": batch_size // micro,
        "learning_rate": lr,
        "num_train_epochs": 1,
        "warmup_steps": 0.1,
        "optim": "adamw_torch_fused",
        "bf16": CUDA,
        "use_cpu": not CUDA,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": seed,
    } | more


def lora_config(model: Any, seed: int = 0, outside: tuple[str, ...] = ()) -> Any:
    """Our default adapter. It seeds torch, so that the adapter made next starts from our weights."""
    distributed.seed_everything(seed)
    task = "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
    return peft.LoraConfig(
        task_type=task, r=16, lora_alpha=32, target_modules=lora.find_targets(model, outside=outside)
    )


def padded_loop(name: str, spec: templates.Spec, steps: list[list[tuple[Any, Any, float]]], lr: float) -> None:
    """Stock transformers and PEFT: tokenise, pad, forward, backward."""
    vision, device = spec.scorer == "vision", "cuda" if CUDA else "cpu"
    kind = {"cross-encoder": "SequenceClassification", "yes-no": "CausalLM", "vision": "ImageTextToText"}[spec.scorer]
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=DTYPE)
    model = peft.get_peft_model(model, lora_config(model, outside=("model.vision_model",))).to(device).train()
    encode = transformers.AutoTokenizer.from_pretrained(name, padding_side="left" if spec.template else "right")
    if vision:
        encode = transformers.AutoProcessor.from_pretrained(name, padding_side="left", **ONE_TILE)
    adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    for step in steps:
        queries, docs, labels = map(list, zip(*step, strict=True))
        if spec.template:
            shown = {"images": [[pictures.load(doc["image"])] for doc in docs]} if vision else {}
            fields = ({"query": q, "document": "<image>" if vision else d} for q, d in zip(queries, docs, strict=True))
            texts = [spec.template.format(instruction=spec.instruction, query_pictures="", **field) for field in fields]
            inputs = encode(text=texts, padding=True, add_special_tokens=False, return_tensors="pt", **shown)
            logits = model(**inputs.to(device), logits_to_keep=1, use_cache=False).logits[:, -1]
            scores = logits[:, spec.answers[0]] - logits[:, spec.answers[1]]
        else:
            inputs = encode(queries, docs, padding=True, truncation=True, max_length=512, return_tensors="pt")
            scores = model(**inputs.to(device)).logits[:, 0]
        torch.nn.functional.binary_cross_entropy_with_logits(scores, torch.tensor(labels).to(scores)).backward()
        torch.nn.utils.clip_grad_norm_(adamw.param_groups[0]["params"], 1.0)
        adamw.step()
        adamw.zero_grad()


def cross_encoder(name: str, chat_template: str | None = None, seed: int = 0, **config: Any) -> Any:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(name, max_length=512, model_kwargs={"dtype": DTYPE}, config_kwargs=config)
    if chat_template:
        model.processor.chat_template = chat_template
    model.add_adapter(lora_config(model.model, seed))
    if hasattr(model.model, "classifier"):  # as ours does; this route leaves it frozen
        model.model.classifier.requires_grad_()
    return model


def picture_encoder(name: str, answers: tuple[int, ...]) -> Any:
    """Under the model's own chat template, which is shorter than ours: it has no instruction."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules.transformer import Transformer
    from sentence_transformers.cross_encoder.modules.logit_score import LogitScore

    options = {"model_kwargs": {"dtype": DTYPE}, "processor_kwargs": ONE_TILE}
    model = CrossEncoder(modules=[Transformer(name, transformer_task="any-to-any", **options), LogitScore(*answers)])
    model.add_adapter(lora_config(model.model, outside=("model.vision_model",)))
    return model


def fit(model: Any, rows: list[Any], groups: int, micro: int, lr: float, seed: int = 0) -> None:
    """sentence-transformers' CrossEncoderTrainer, with `groups` queries a step and `micro` pairs a call."""
    from datasets import Dataset
    from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments, losses

    class InOrder(CrossEncoderTrainer):
        def get_batch_sampler(self, dataset: Any, batch_size: int, *args: Any, **kwargs: Any) -> Any:
            return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    pairs: list[dict[str, Any]] = []
    for step in in_our_order(rows, groups, seed):
        found = [
            {"query": r["query"], "doc": doc["image"] if isinstance(doc, dict) else doc, "label": float(side == "pos")}
            for r in step
            for side in ("pos", "neg")
            for doc in r[side]
        ]
        pairs += random.Random(seed).sample(found, len(found))  # as its own sampler mixes them
    settings = CrossEncoderTrainingArguments(**arguments(groups * len(pairs) // len(rows), micro, lr, seed))
    InOrder(model, settings, Dataset.from_list(pairs), loss=losses.BinaryCrossEntropyLoss(model)).train()


def sft(
    name: str, examples: list[dict[str, list[int]]], batch_size: int, micro: int, lr: float, packed: bool
) -> list[float]:
    """TRL's SFTTrainer on our token ids and labels, at a constant rate. Returns each step's loss."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE, use_cache=False)
    more: dict[str, Any] = {
        "warmup_steps": 0,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "train_sampling_strategy": "sequential",
    }
    settings = SFTConfig(**arguments(batch_size, micro, lr, padding_free=packed, max_length=None, **more))
    ordered = [example for step in in_our_order(examples, batch_size) for example in step]
    trainer = SFTTrainer(
        peft.get_peft_model(model, lora_config(model)), settings, train_dataset=Dataset.from_list(ordered)
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
