"""The three kinds of prompt. Each folds into plain vectors, which are what a checkpoint's adapter file holds."""

from collections.abc import Mapping
from pathlib import Path

from engine import checkpoint, files, models, state, zero
from engine.checkpoint import store
from engine.config import run_path
from engine.errors import UserError
from engine.models import adapters, lora
from engine.patterns import matches
from engine.prompts.options import Prompting, PromptTuning

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

EARLIER = "earlier_prompts.safetensors"
_PEFT_KEY = "prompt_embeddings"  # the prompt's name in an adapter's file
_COMMON_WORDS = 5000  # a new prompt is sampled from so many of the vocabulary's first tokens


class Prompt(nn.Module):
    """Takes the place of PEFT's prompt encoder."""

    def __init__(self, cfg: Prompting, start: Tensor) -> None:
        """`start` is [tokens, width], or for combine [tokens, vectors, width]."""
        super().__init__()
        self.kind = cfg.kind
        self.temperature = cfg.temperature
        self.vectors = nn.Parameter(start.clone(), requires_grad=not cfg.pretrained_prompts)
        if cfg.kind == "residual":
            width = start.shape[1]
            down = nn.Linear(width, cfg.mlp_size)
            up = nn.Linear(cfg.mlp_size, width)
            self.down = down.weight
            self.down_bias = down.bias
            self.up = up.weight
            self.up_bias = up.bias
            # The branch starts at a tenth of the embeddings' size, so that the prompt starts near them.
            self.gain = nn.Parameter(torch.full_like(up.bias, 0.1 * float(start.float().std())))
            self.shift = nn.Parameter(torch.zeros_like(up.bias))
        elif cfg.kind == "combine":
            tokens, count, _ = start.shape
            if cfg.pretrained_prompts:
                self.weights = nn.Parameter(torch.full((tokens, count), 1 / count))
            else:
                self.weights = nn.Parameter(torch.randn(tokens, count) / count**0.5)

    def fold(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The prompt as a pure function of this module's tensors, live or gathered."""
        dtype = parts["vectors"].dtype
        parts = {name: tensor.float() for name, tensor in parts.items()}
        prompt = parts["vectors"]
        if self.kind == "residual":
            narrow = F.linear(prompt, parts["down"], parts["down_bias"]).relu()
            branch = F.linear(narrow, parts["up"], parts["up_bias"])
            prompt = prompt + F.layer_norm(branch, branch.shape[1:], parts["gain"], parts["shift"])
        elif self.kind == "combine":
            weights = parts["weights"]
            if self.temperature:
                weights = (weights / self.temperature).softmax(1)
            prompt = (weights[:, :, None] * prompt).sum(1)
        return prompt.to(dtype, copy=True)

    def forward(self) -> Tensor:
        """The prompt's vectors, [tokens, width]."""
        return self.fold(dict(self.named_parameters()))


def _read_prompt(folder: Path, tokens: int, width: int) -> Tensor:
    config, tensors = adapters.read_adapter(folder)
    if config.peft_type != "PROMPT_TUNING" or _PEFT_KEY not in tensors:
        raise UserError(f"{folder} is no prompt-tuning adapter")
    # For an encoder-decoder PEFT stores a second block of vectors, which it never reads.
    vectors = tensors[_PEFT_KEY][: config.num_virtual_tokens]
    state.check_fit(f"{folder} (see --n-tokens)", {_PEFT_KEY: vectors.shape}, {_PEFT_KEY: (tokens, width)})
    return vectors


def _earlier_folders(cfg: PromptTuning) -> list[Path]:
    if cfg.full:
        return []
    if cfg.init_from and cfg.kind == "combine":
        raise UserError("--init-from needs --kind plain or residual; combine takes --pretrained-prompts")
    if cfg.init_from:
        return [Path(cfg.init_from)]
    return [Path(folder) for folder in cfg.pretrained_prompts]


def _kept_copy(cfg: PromptTuning, folders: list[Path]) -> Path | None:
    """The earlier prompts' file in the checkpoint that this run goes on from, where it stands in for `folders`."""
    origin = checkpoint.start_of(run_path(cfg), cfg.init_from or cfg.resume_from)
    if not folders or origin is None or not (origin / EARLIER).exists():
        return None
    if origin in folders and not cfg.resume_from:  # a new run starts from that checkpoint's own prompt
        return None
    if cfg.pretrained_prompts and all(folder.exists() for folder in folders):  # read them, so that a change is seen
        return None
    return origin / EARLIER


class Earlier:
    """The prompts of `--pretrained-prompts` or `--init-from`. Checkpoints keep them, as they may stay frozen."""

    def __init__(self, cfg: PromptTuning, width: int) -> None:
        folders = _earlier_folders(cfg)
        kept = _kept_copy(cfg, folders)
        if kept:
            self.prompts = list(load_file(kept)["earlier"].clone())
        else:
            self.prompts = [_read_prompt(folder, cfg.n_tokens, width) for folder in folders]
        self.fingerprint = files.digest([prompt.tolist() for prompt in self.prompts])[:16]

    def save(self, folder: Path) -> None:
        """Write them, if there are any, into a checkpoint's folder."""
        if self.prompts:
            store.write_tensors(folder / EARLIER, {"earlier": torch.stack(self.prompts)})


def _starting_ids(cfg: PromptTuning, source: models.Source) -> Tensor:
    """The tokens whose embeddings a new prompt starts from."""
    tokenizer = source.tokenizer
    if cfg.init_text:
        ids = tokenizer.text(cfg.init_text)
        if not ids:
            raise UserError("--init-text has no tokens")
        return torch.tensor([ids[at % len(ids)] for at in range(cfg.n_tokens)])

    def is_word(token: int) -> bool:
        is_spare = str(tokenizer.stock.convert_ids_to_tokens(token)).startswith("[unused")
        return token not in tokenizer.special and not is_spare

    words = torch.tensor([token for token in range(min(len(tokenizer.stock), _COMMON_WORDS)) if is_word(token)])
    shape = (cfg.n_tokens, cfg.n_comb_tokens) if cfg.kind == "combine" else (cfg.n_tokens,)
    return words[torch.randint(len(words), shape, generator=torch.Generator().manual_seed(cfg.seed))]


def _starting_vectors(model: PreTrainedModel, cfg: PromptTuning, source: models.Source, earlier: Earlier) -> Tensor:
    if cfg.pretrained_prompts:
        return torch.stack(earlier.prompts, 1)
    if earlier.prompts:  # the one of --init-from
        return earlier.prompts[0]
    ids = _starting_ids(cfg, source)
    embedding = model.get_input_embeddings()
    with zero.whole(embedding.parameters()), torch.no_grad():
        return embedding(ids.to(embedding.weight.device)).cpu()


def _refuse_word_embeddings(model: PreTrainedModel, trained: list[str]) -> None:
    words = model.get_input_embeddings().weight
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.weight is words and matches(name, trained):
            raise UserError(f"{name} can't train beside a prompt, as PEFT would not read it: use --full")


def attach(
    model: PreTrainedModel, cfg: PromptTuning, source: models.Source, earlier: Earlier, adapter: lora.Adapter | None
) -> "peft.PeftModel | PreTrainedModel":
    """The model as a PEFT prompt-tuning model with one of our prompts; with `--full`, the model itself."""
    if cfg.full:
        return lora.attach(model, cfg, adapter)
    return _with_prompt(model, cfg, source, _starting_vectors(model, cfg, source, earlier), adapter)


def attach_saved(
    model: PreTrainedModel, cfg: PromptTuning, source: models.Source, adapter: lora.Adapter
) -> peft.PeftModel:
    """The model with a checkpoint's prompt and head. A saved prompt is plain, and `cfg` must say so."""
    return _with_prompt(model, cfg, source, adapter.tensors[_PEFT_KEY][: cfg.n_tokens], adapter)


def _with_prompt(
    model: PreTrainedModel, cfg: PromptTuning, source: models.Source, start: Tensor, adapter: lora.Adapter | None
) -> peft.PeftModel:
    trained_fully = adapter.config.modules_to_save if adapter else lora.whole_modules(model, cfg)
    _refuse_word_embeddings(model, trained_fully or [])
    config = peft.PromptTuningConfig(
        task_type="SEQ_2_SEQ_LM" if source.config.is_encoder_decoder else "SEQ_CLS",
        num_virtual_tokens=cfg.n_tokens,
        token_dim=start.shape[-1],
        num_layers=source.layers,
        num_attention_heads=source.config.num_attention_heads,
        num_transformer_submodules=1,
        modules_to_save=trained_fully or None,
    )
    with models.seeded(cfg.seed):
        wrapped = lora.inject(model, config, cfg)
        prompt = Prompt(cfg, start)
    if adapter:
        beside_the_prompt = {key: tensor for key, tensor in adapter.tensors.items() if key != _PEFT_KEY}
        lora.load_weights(state.adapter_parameters(wrapped), beside_the_prompt)
    wrapped.prompt_encoder["default"] = prompt.to(model.dtype)
    return wrapped
