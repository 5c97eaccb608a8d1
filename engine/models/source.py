"""A model's files: fetched once a host, checked and fingerprinted. No weights are loaded here."""

import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from engine import files
from engine.checkpoint import start_of, store
from engine.config import Lora, Model, Options, run_path
from engine.config.memory import Footprint
from engine.config.model import read_peft_config, trained_tokens
from engine.distributed import World
from engine.errors import UserError
from engine.models import footprint, spec_file
from engine.models.text import Tokenizer
from engine.packing import first_position
from engine.packing.families import family_of

import torch
import transformers
from huggingface_hub import errors as hub
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

_WEIGHTS = "model*.safetensors"
_PICKLES = "pytorch_model*.bin"
# Stored fingerprints cover the weights, config.json and these. Any other file to download goes in `_ALSO_FETCHED`.
_TOKENIZER = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*processor_config.json", "chat_template.*")
_PROCESSOR = ("*processor_config.json", "*.py")
_ALSO_FETCHED = (
    "generation_config.json",
    spec_file.NAME,
    "*.index.json",
    "additional_chat_templates/*",
    # What sentence-transformers saves beside a model:
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/config.json",
    "[0-9]*_*/model.safetensors",
)


@dataclass(frozen=True)
class Source:
    """A model's files on this host."""

    name: str  # on the hub, or the folder's absolute path
    folder: Path
    config: PreTrainedConfig
    tokenizer: Tokenizer
    parameters: int
    fingerprint: str
    commit: str | None = None  # of a hub model
    # What the adapter that is used with the model, and `--add-tokens`, make of its vocabulary:
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)  # {} where the tokenizer is the model's own
    added_tokens: Sequence[int] = ()
    trained_tokens: Sequence[int] | None = None  # whose rows the adapter trains; None where there is no adapter yet
    stored_rows: Mapping[str, int] = field(default_factory=dict)  # of each whole matrix in the adapter's file

    @property
    def width(self) -> int:
        """The size of a hidden state."""
        return self.config.get_text_config().hidden_size

    @property
    def layers(self) -> int:
        """How many layers text passes through."""
        return self.config.get_text_config().num_hidden_layers

    @property
    def is_decoder(self) -> bool:
        """Whether the family is other than BERT and its kin, which fill in masks."""
        return self.config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES

    @property
    def architecture(self) -> str:
        """The name of the class that saved the weights."""
        return (self.config.architectures or [""])[0]

    @property
    def has_classifier(self) -> bool:
        """Whether the weights hold a head that classifies sequences."""
        return self.architecture.endswith("ForSequenceClassification")

    @property
    def is_causal_lm(self) -> bool:
        """Whether the weights are those of a causal LM, which may read pictures or sound too."""
        if self.config.is_encoder_decoder or self.has_classifier:
            return False
        return (
            self.architecture.endswith("ForCausalLM")
            or self.architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
            or hasattr(self.config, "vision_config")
        )

    def max_length(self, asked: int | None, default: int) -> int:
        """`--max-length`, or the default, within what the model's positions allow."""
        text = self.config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or 0
        if positions <= 0:  # a recurrent model, or one with relative positions
            return asked or default
        limit = positions - first_position(text)
        if asked and asked > limit:
            raise UserError(f"--max-length {asked} is more than the {limit} positions of {self.name}")
        return asked or min(default, limit)

    def compilable_layers(self, cfg: Options) -> int:
        """Its layers, if each compiles to one graph; else 0. Experts and 8-bit layers branch on their data."""
        text = self.config.get_text_config()
        has_experts = any(getattr(text, name, None) for name in ("num_experts", "num_local_experts"))
        is_packed = cfg.fast and isinstance(cfg, Lora) and family_of(self.config)
        return text.num_hidden_layers if is_packed and not has_experts and cfg.quantize != "int8" else 0

    def footprint(self, cfg: Options, device: torch.device) -> Footprint:
        """What training this model as `cfg` says holds in the memory of such a device."""
        return footprint.count(self.config, self.parameters, cfg, device)

    def copy_tokenizer(self, target: Path) -> None:
        """Copy the files of the tokenizer and the processor, and the model's own code, into the folder `target`."""
        patterns = _PROCESSOR if self.tokenizer_files else (*_TOKENIZER, *_PROCESSOR)
        for path in _matching(self.folder, *patterns):
            shutil.copyfile(path, target / path.name)
        _write(self.tokenizer_files, target)


def copy_templates(checkpoint: Path, target: Path) -> None:
    """Put the chat templates that a checkpoint was trained under in the place of those of the tokenizer in `target`."""
    if not (checkpoint / CHAT_TEMPLATE_FILE).exists():
        return
    shutil.copyfile(checkpoint / CHAT_TEMPLATE_FILE, target / CHAT_TEMPLATE_FILE)
    if (checkpoint / CHAT_TEMPLATE_DIR).exists():
        shutil.copytree(checkpoint / CHAT_TEMPLATE_DIR, target / CHAT_TEMPLATE_DIR, dirs_exist_ok=True)
    # llama.cpp's converter, and a processor, would prefer a template in one of these older places.
    (target / "chat_template.json").unlink(missing_ok=True)
    settings = spec_file.read_json(target / "tokenizer_config.json")
    if settings.pop("chat_template", None):
        (target / "tokenizer_config.json").write_text(files.to_json(settings), encoding="utf-8")


class _Inherited(NamedTuple):
    """What an adapter's folder says of the vocabulary that it was trained with."""

    tokenizer_files: dict[str, bytes]
    trained_tokens: list[int] | None
    stored_rows: dict[str, int]


def fetch(cfg: Model, world: World, adapter: Path | None = None) -> Source:
    """Collective. The files of `--model`, which one rank of each host downloads where they are on the hub.

    The tokenizer is that of `adapter`, or of the adapter that a run goes on from, if that has one.
    """
    source = world.host_first(lambda: _open(cfg))
    if not adapter and not isinstance(cfg, Options):
        return source
    inherited = world.on_main(lambda: _read_inherited(adapter or _start_of_run(cfg)))
    source = replace(source, trained_tokens=inherited.trained_tokens, stored_rows=inherited.stored_rows)
    tokens = getattr(cfg, "add_tokens", ())
    return _with_tokenizer(source, inherited.tokenizer_files, tokens, cfg.trust_remote_code)


def _start_of_run(cfg: Model) -> Path | None:
    return start_of(run_path(cfg), cfg.init_from or cfg.resume_from) if isinstance(cfg, Options) else None


def _read_inherited(folder: Path | None) -> _Inherited:
    if not folder or not (folder / "adapter_config.json").is_file():
        return _Inherited({}, None, {})
    tokenizer_files = {}
    if _matching(folder, "tokenizer.json", "tokenizer_config.json"):
        paths = [*_matching(folder, *_TOKENIZER), *(folder / CHAT_TEMPLATE_DIR).glob("*.jinja")]
        tokenizer_files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    rows = {}
    with suppress(store.Damaged):  # reading the weights reports that, or goes back to an older checkpoint
        for key, file in store.open_tensors(folder, store.ADAPTER).items():
            if key.endswith(".weight") and ".lora_" not in key:
                rows[key] = file.get_slice(key).get_shape()[0]
    return _Inherited(tokenizer_files, trained_tokens(read_peft_config(folder)), rows)


def _write(contents: Mapping[str, bytes], folder: Path) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _with_tokenizer(source: Source, given: dict[str, bytes], tokens: Sequence[str], trusted: bool) -> Source:
    """The source with the tokenizer in the `given` files, or else its own, and with `tokens` added to that."""
    if not given and not tokens:
        return source
    stock = _load_tokenizer(source, given, trusted)
    known = stock.get_added_vocab()
    stock.add_tokens([transformers.AddedToken(token, normalized=False) for token in tokens if token not in known])
    source = replace(source, added_tokens=stock.convert_tokens_to_ids(list(dict.fromkeys(tokens))))
    tokenizer = Tokenizer(stock)
    if tokenizer.fingerprint == source.tokenizer.fingerprint:
        return source
    with tempfile.TemporaryDirectory() as scratch:
        stock.save_pretrained(scratch)
        written = (path for path in Path(scratch).rglob("*") if path.is_file())
        contents = {path.relative_to(scratch).as_posix(): path.read_bytes() for path in written}
    stock.name_or_path = f"{source.folder}@{tokenizer.fingerprint}"  # data is cached under this name
    return replace(source, tokenizer=tokenizer, tokenizer_files=contents)


def _load_tokenizer(source: Source, given: dict[str, bytes], trusted: bool) -> PreTrainedTokenizerBase:
    """What the `given` files lack, be it the vocabulary or a chat template, is the model's own."""
    own = source.tokenizer.stock
    borrowed = ("config.json", "*.py") if {"tokenizer.json", "tokenizer_config.json"} <= given.keys() else ("*",)
    with tempfile.TemporaryDirectory() as scratch:
        for path in _matching(source.folder, "config.json", "*.py", *_TOKENIZER):
            if any(map(path.match, borrowed)) and not path.match("chat_template.*"):
                shutil.copyfile(path, Path(scratch, path.name))
        _write(given, Path(scratch))
        try:
            stock = transformers.AutoTokenizer.from_pretrained(scratch, trust_remote_code=trusted)
        except Exception as error:  # the tokenizers library raises no narrower kind
            raise UserError(f"the adapter's tokenizer can't be loaded: {' '.join(str(error).split())}") from None
    if len(stock.get_vocab().items() & own.get_vocab().items()) < len(own) / 2:
        raise UserError(f"the adapter's tokenizer gives most tokens other ids than that of {source.name} does")
    stock.chat_template = stock.chat_template or own.chat_template
    return stock


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return sorted(path for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in patterns))


def _open(cfg: Model) -> Source:
    if not cfg.model:
        raise UserError("there is no model: give --model")
    if Path(cfg.model).is_dir():
        if cfg.revision and not cfg.commit:  # a run that began on the hub may go on with a copy of the files
            raise UserError(f"--revision is for a model on the hub, and {cfg.model} is a folder")
        folder = Path(cfg.model).absolute()
        name = str(folder)
        commit = cfg.commit
    else:
        folder = _download(cfg)
        name = cfg.model
        commit = folder.name  # the hub's cache names a snapshot after its commit

    weights = _weight_files(folder, cfg)
    config, tokenizer = _config_and_tokenizer(folder, cfg)
    digests = [files.cached_digest(path) for path in (*weights, *_matching(folder, "config.json", *_TOKENIZER))]
    return Source(name, folder, config, tokenizer, _count(folder, weights), files.digest(digests)[:16], commit)


def _download(cfg: Model) -> Path:
    # An adapter's config is fetched only so that the refusal can name it.
    wanted = ["config.json", "adapter_config.json", _WEIGHTS, *_TOKENIZER, *_ALSO_FETCHED]
    if cfg.trust_remote_code:
        wanted.append("*.py")
    try:
        folder = Path(snapshot_download(cfg.model, revision=cfg.commit or cfg.revision, allow_patterns=wanted))
        if cfg.allow_pickle and not _matching(folder, _WEIGHTS):
            snapshot_download(cfg.model, revision=folder.name, allow_patterns=[_PICKLES, f"[0-9]*_*/{_PICKLES}"])
    except Exception as error:  # the hub's client lets those of its HTTP library through
        raise UserError(f"{cfg.model} is no folder, and {_why_not_fetched(error, cfg)}") from None
    return folder


def _why_not_fetched(error: BaseException, cfg: Model) -> str:
    if isinstance(error, hub.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # why the client turned to its cache
    if isinstance(error, hub.GatedRepoError):
        return "it is gated: accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, hub.RevisionNotFoundError):
        return f"the hub has no revision {cfg.commit or cfg.revision} of it: check --revision"
    if isinstance(error, hub.RepositoryNotFoundError | hub.HFValidationError):
        return "the hub has no such model: check the name, and for a private model run `hf auth login`"
    if isinstance(error, hub.HfHubHTTPError):
        return f"the hub answered with status {error.response.status_code}: check the name, or try again later"
    if isinstance(error, hub.OfflineModeIsEnabled):
        return "it is not in the cache while HF_HUB_OFFLINE keeps the network off"
    if isinstance(error, OSError) and error.filename:
        return f"its download can't be stored: {error}"
    return f"the hub can't be reached ({type(error).__name__}: {error}): check the network, or name a folder"


def _weight_files(folder: Path, cfg: Model) -> list[Path]:
    if (folder / "adapter_config.json").exists():
        raise UserError(f"--model {cfg.model} is an adapter: name its base model, and give the adapter to --init-from")
    weights = _matching(folder, _WEIGHTS)
    if not weights and cfg.allow_pickle:
        weights = _matching(folder, _PICKLES)
    if not weights:
        raise UserError(f"--model {cfg.model} has no safetensors weights; --allow-pickle loads pickled ones")
    return weights


def _config_and_tokenizer(folder: Path, cfg: Model) -> tuple[PreTrainedConfig, Tokenizer]:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
    except (OSError, ValueError, ImportError, hub.StrictDataclassError) as error:
        if "custom code" in str(error):
            problem = " without its own code, which --trust-remote-code runs"
        else:
            problem = ": " + " ".join(str(error).strip().partition("\n\n")[0].split())
        raise UserError(f"--model {cfg.model} can't be loaded{problem}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes up an empty one
        raise UserError(f"--model {cfg.model} has no tokenizer files: save the tokenizer beside the model")
    return config, Tokenizer(tokenizer)


def _count(folder: Path, weights: list[Path]) -> int:
    """The number of parameters. Pickles would have to be loaded for that, so they are taken to hold 16-bit ones."""
    tensors = store.open_tensors(folder, _WEIGHTS)
    if not tensors:
        return sum(path.stat().st_size for path in weights) // 2
    return sum(math.prod(file.get_slice(name).get_shape()) for name, file in tensors.items())
