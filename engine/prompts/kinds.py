"""The three kinds of prompt. Each folds into plain vectors, which are what a checkpoint's adapter file holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engine import checkpoint, files, models, state, zero
from engine.checkpoint import store
from engine.config import POSITIVE, Settings, flag
from engine.errors import UserError
from engine.models import lora
from engine.patterns import matches

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

EARLIER = "earlier_prompts.safetensors"


@dataclass(frozen=True, kw_only=True)
class Prompting(Settings):
    kind: Literal["plain", "residual", "combine"] = flag("plain", "How the prompt is built from what trains.")
    n_tokens: int = flag(20, "The prompt's length.", POSITIVE)
    init_text: str | None = flag(None, "Start from this text, repeated to length. None: sampled vocabulary.")
    mlp_size: int = flag(128, "residual: the width of the bottleneck.", POSITIVE)
    n_comb_tokens: int = flag(32, "combine: the vectors that each token is a sum of.", POSITIVE)
    pretrained_prompts: tuple[str, ...] = flag((), "combine: mix these adapters' prompts instead.", path=True)
    temperature: float | None = flag(None, "combine: weigh by a softmax at this temperature. None: freely.", POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.pretrained_prompts or self.temperature) and self.kind != "combine":
            raise UserError("--pretrained-prompts and --temperature need --kind combine")
        if self.init_text and self.kind == "combine":
            raise UserError("--init-text needs --kind plain or residual")

    def experiment(self) -> str:
        mixed = f"-mix{len(self.pretrained_prompts)}" if self.pretrained_prompts else f"-comb{self.n_comb_tokens}"
        sizes = {"plain": "", "residual": f"-mlp{self.mlp_size}", "combine": mixed}[self.kind]
        return "full" if getattr(self, "full", False) else f"{self.kind}-{self.n_tokens}{sizes}"


class Prompt(nn.Module):
    """Takes the place of PEFT's prompt encoder."""

    def __init__(self, cfg: Any, start: Tensor) -> None:
        """`start` is [tokens, width], or for combine [tokens, vectors, width]."""
        super().__init__()
        self.kind, self.temperature = cfg.kind, cfg.temperature
        self.vectors = nn.Parameter(start.clone(), requires_grad=not cfg.pretrained_prompts)
        if cfg.kind == "residual":
            down, up = nn.Linear(start.shape[1], cfg.mlp_size), nn.Linear(cfg.mlp_size, start.shape[1])
            self.down, self.down_bias, self.up, self.up_bias = down.weight, down.bias, up.weight, up.bias
            # The branch starts at a tenth of the embeddings' size, so that the prompt starts near them.
            self.gain = nn.Parameter(torch.full_like(up.bias, 0.1 * float(start.float().std())))
            self.shift = nn.Parameter(torch.zeros_like(up.bias))
        elif cfg.kind == "combine":
            count = start.shape[1]
            even, drawn = torch.full(start.shape[:2], 1 / count), torch.randn(start.shape[:2]) / count**0.5
            self.weights = nn.Parameter(even if cfg.pretrained_prompts else drawn)

    def fold(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The prompt as a pure function of this module's tensors, live or gathered."""
        p = {name: tensor.float() for name, tensor in parts.items()}
        prompt = p["vectors"]
        if self.kind == "residual":
            branch = F.linear(F.linear(prompt, p["down"], p["down_bias"]).relu(), p["up"], p["up_bias"])
            prompt = prompt + F.layer_norm(branch, branch.shape[1:], p["gain"], p["shift"])
        elif self.kind == "combine":
            weights = (p["weights"] / self.temperature).softmax(1) if self.temperature else p["weights"]
            prompt = (weights[:, :, None] * prompt).sum(1)
        return prompt.to(parts["vectors"].dtype, copy=True)

    def forward(self) -> Tensor:
        return self.fold(dict(self.named_parameters()))


def _vectors(adapter: lora.Adapter, count: int, width: int, name: Any) -> Tensor:
    config, tensors = adapter
    if config.peft_type != "PROMPT_TUNING":
        raise UserError(f"{name} is no prompt-tuning adapter")
    # For an encoder-decoder PEFT stores a second block of vectors, which it never reads.
    found = {
        key: tensor[: config.num_virtual_tokens].shape for key, tensor in tensors.items() if key == "prompt_embeddings"
    }
    state.check_fit(f"{name} (see --n-tokens)", found, {"prompt_embeddings": (count, width)})
    return tensors["prompt_embeddings"][:count]


class Earlier:
    """The prompts of `--pretrained-prompts` or `--init-from`. Checkpoints keep them, as they may stay frozen."""

    def __init__(self, cfg: Any, width: int) -> None:
        paths = [] if cfg.full else [Path(path) for path in cfg.pretrained_prompts or filter(None, [cfg.init_from])]
        if paths and cfg.init_from and cfg.kind == "combine":
            raise UserError("--init-from needs --kind plain or residual; combine takes --pretrained-prompts")
        origin = checkpoint.origin(cfg)
        kept = origin / EARLIER if origin and (cfg.resume_from or origin not in paths) else None
        if paths and kept and kept.exists() and (cfg.init_from or not all(path.exists() for path in paths)):
            self.prompts = list(load_file(kept)["earlier"].clone())
        else:
            self.prompts = [_vectors(lora.read_adapter(path), cfg.n_tokens, width, path) for path in paths]
        self.fingerprint = files.digest([prompt.tolist() for prompt in self.prompts])[:16]

    def save(self, folder: Path) -> None:
        if self.prompts:
            store.write_tensors(folder / EARLIER, {"earlier": torch.stack(self.prompts)})


def _start(model: Any, cfg: Any, source: models.Source) -> Tensor:
    if cfg.init_text:
        ids = torch.tensor((source.tokenizer.text(cfg.init_text) * cfg.n_tokens)[: cfg.n_tokens])
        if not len(ids):
            raise UserError("--init-text has no tokens")
    else:
        words = [i for i in range(min(len(source.tokenizer.stock), 5000)) if i not in source.tokenizer.special]
        words = [i for i in words if not str(source.tokenizer.stock.convert_ids_to_tokens(i)).startswith("[unused")]
        shape = (cfg.n_tokens, cfg.n_comb_tokens) if cfg.kind == "combine" else (cfg.n_tokens,)
        ids = torch.tensor(words)[torch.randint(len(words), shape, generator=torch.Generator().manual_seed(cfg.seed))]
    embedding = model.get_input_embeddings()
    with zero.whole(embedding.parameters()), torch.no_grad():
        return embedding(ids.to(embedding.weight.device)).cpu()


def attach(model: Any, cfg: Any, source: models.Source, earlier: Earlier, adapter: lora.Adapter | None) -> Any:
    """The model as a PEFT prompt-tuning model with one of our prompts; with `--full`, the model itself."""
    if cfg.full:
        return lora.attach(model, cfg, adapter)
    start = torch.stack(earlier.prompts, 1) if earlier.prompts else _start(model, cfg, source)
    saved, words = (
        adapter[0].modules_to_save if adapter else lora.whole_modules(model, cfg),
        model.get_input_embeddings(),
    )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.weight is words.weight and matches(name, saved or ()):
            raise UserError(f"{name} can't train beside a prompt, as PEFT would not read it: use --full")
    config = peft.PromptTuningConfig(
        task_type="SEQ_2_SEQ_LM" if source.config.is_encoder_decoder else "SEQ_CLS",
        num_virtual_tokens=cfg.n_tokens,
        token_dim=start.shape[-1],
        num_layers=source.layers,
        num_attention_heads=source.config.num_attention_heads,
        num_transformer_submodules=1,
        modules_to_save=saved or None,
    )
    wrapped = lora.wrap(model, config, cfg)
    if adapter:
        start, rest = start[:, 0], {key: tensor for key, tensor in adapter[1].items() if key != "prompt_embeddings"}
        lora.load_weights(state.adapter_parameters(wrapped), rest)
    wrapped.prompt_encoder["default"] = Prompt(cfg, start).to(model.dtype)
    return wrapped
