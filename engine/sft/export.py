"""`zeroloop export` for a chat model."""

import shutil
from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.config import Options
from engine.errors import UserError
from engine.models import adapters, export, lora, on_disk
from engine.models.text import Tokenizer
from engine.sft.format import ChatFormat
from engine.sft.options import Chat
from engine.sft.stopping import stop_at_every_end

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE


def language_model(checkpoint: str, base: str | None = None, **settings: Any) -> export.Job:
    """The export of a causal LM. `settings` are flags of loading, such as `trust_remote_code`."""
    base_model, adapter = adapters.base_and_adapter(checkpoint, base)
    if adapter and adapter.config.is_prompt_learning:
        raise UserError(
            "a prompt can't be merged into weights: load the checkpoint itself with PeftModel.from_pretrained"
        )
    settings = adapters.base_settings(checkpoint, base) | settings
    cfg = Options(model=base_model, precision="fp32", full=adapter is None, fast=False, **settings)
    source = models.fetch(cfg, distributed.alone("cpu"))
    if not export.is_causal_lm(source):
        raise UserError(f"{checkpoint} is neither a reranker nor a causal LM: merge it with PEFT's merge_and_unload")
    export.check_checkpoint(Path(checkpoint), source, cfg, base)
    auto = AutoModelForCausalLM
    with on_disk.in_fp32(source, cfg.quantize) as readable:
        model = lora.attach(models.load(readable, cfg, auto), cfg, adapter).eval()
    ids = torch.tensor([source.tokenizer.text("The sum of two and three is five, and a week has seven days.")])

    def finish(merged: PreTrainedModel, folder: Path) -> PreTrainedModel:
        if Path(checkpoint, CHAT_TEMPLATE_FILE).exists():
            shutil.copyfile(Path(checkpoint, CHAT_TEMPLATE_FILE), folder / CHAT_TEMPLATE_FILE)
        if Path(checkpoint, CHAT_TEMPLATE_DIR).exists():
            shutil.copytree(Path(checkpoint, CHAT_TEMPLATE_DIR), folder / CHAT_TEMPLATE_DIR)
        return merged

    def outputs(folder: Path) -> Tensor:
        return models.pretrained(auto, folder, trust_remote_code=cfg.trust_remote_code)(ids).logits[0].float()

    usage = (
        "Load it with `AutoModelForCausalLM.from_pretrained`, and prompt it through `tokenizer.apply_chat_template`."
    )
    expected = model(input_ids=ids.to(model.device)).logits[0].cpu()
    return export.Job(source, model, expected, outputs, usage, finish)


def chat_model(checkpoint: str, base: str | None = None, **settings: Any) -> export.Job:
    """`language_model`, with a generation config that stops where the trained template ends a turn."""
    job = language_model(checkpoint, base, **settings)
    trust_remote_code = bool(settings.get("trust_remote_code"))

    def finish(merged: PreTrainedModel, folder: Path) -> PreTrainedModel:
        model = job.finish(merged, folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        chat = ChatFormat(Tokenizer(tokenizer), Chat())  # under the templates that were trained
        stop_at_every_end(model, chat)
        return model

    return job._replace(finish=finish)
