"""A chat model's part of `zeroloop export`: its templates, and the tokens at which it stops."""

from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.errors import UserError
from engine.models import export
from engine.models.source import copy_templates
from engine.models.text import Tokenizer
from engine.sft.format import ChatFormat
from engine.sft.options import Chat
from engine.sft.stopping import stop_at_every_end

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

_TEXT = "The sum of two and three is five, and a week has seven days."
_USAGE = "Load it with `AutoModelForCausalLM.from_pretrained`, and prompt it through `tokenizer.apply_chat_template`."


class _Probe:
    """The logits at each position of one text."""

    def __init__(self, saved: models.SavedModel, model: nn.Module) -> None:
        self.trust_remote_code = saved.cfg.trust_remote_code
        self.ids = torch.tensor([saved.source.tokenizer.text(_TEXT)])
        self.expected = self._logits(model)

    def _logits(self, model: nn.Module) -> list[Tensor]:
        return list(model(input_ids=self.ids).logits[0].float())

    def outputs(self, folder: Path) -> list[Tensor]:
        return self._logits(models.pretrained(AutoModelForCausalLM, folder, trust_remote_code=self.trust_remote_code))


def job(checkpoint: str | Path, **settings: Any) -> export.Job:
    """The export of a causal LM. `settings` are those of `models.open_checkpoint`."""
    saved = models.open_checkpoint(checkpoint, models.Inference, distributed.alone("cpu"), **export.EXACT, **settings)
    if saved.adapter and saved.adapter.config.is_prompt_learning:
        raise UserError(
            "a prompt can't be merged into weights: load the checkpoint itself with PeftModel.from_pretrained"
        )
    if not saved.generates:
        raise UserError(f"{checkpoint} is neither a reranker nor a causal LM: merge it with PEFT's merge_and_unload")
    model = saved.load(lambda source: models.load(source, saved.cfg, AutoModelForCausalLM), for_export=True)

    def finish(merged: PreTrainedModel, folder: Path) -> PreTrainedModel:
        copy_templates(saved.folder, folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=saved.cfg.trust_remote_code)
        stop_at_every_end(merged, ChatFormat(Tokenizer(tokenizer), Chat()))  # under the templates that were trained
        return merged

    def token_losses(ids: list[int]) -> Tensor:
        logits = model(input_ids=torch.tensor([ids[:-1]])).logits[0].float()
        return nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")

    return export.Job(saved.source, model, _Probe(saved, model), _USAGE, finish, token_losses)
