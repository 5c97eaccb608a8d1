"""The workloads: random models in the shapes of published ones, and random text with lengths like real text's.

Every word is one token, so the lengths are exact and nothing has to be downloaded.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
GROUP = 8  # documents a query, of which the first is relevant

_SPECIAL = ["<pad>", "<start>", "<end>", "<unknown>"]
_WORDS = [f"w{number}" for number in range(500)]
_VOCABULARY = [*_SPECIAL, "yes", "no", "user", "assistant", *_WORDS]
_CHAT = (
    "{% for m in messages %}<start> {{ m.role }} {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
# About as long as Qwen3-Reranker's prompt: 60 tokens before the query, and 9 after the document.
TEMPLATE = " ".join([*_WORDS[:60], "{query}", *_WORDS[:3], "{document}", *_WORDS[:9]])

_TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 512}
_SIZES: dict[str, dict[str, Any]] = {
    "modernbert": {"classifier_pooling": "mean", "num_labels": 1, "cls_token_id": 1, "sep_token_id": 2},  # base size
    "qwen3": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "llama": {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 32768},  # as Mistral-7B
}

Task = Literal["cross-encoder", "yes-no", "sft"]


@dataclass(frozen=True)
class Work:
    """A model, what it learns, and how many rows make a step of the race."""

    name: str
    family: str
    task: Task
    batch_size: int
    root: Path

    @property
    def model(self) -> Path:
        """The base model's folder."""
        return self.root / self.family

    @property
    def adapter(self) -> Path:
        """The adapter that every contender starts from."""
        return self.root / f"{self.family}-adapter"

    @property
    def recipe(self) -> str:
        """The recipe that trains it."""
        return "lora_sft" if self.task == "sft" else "lora_rerank"

    @property
    def auto_class(self) -> Any:
        """What loads it."""
        is_classifier = self.task == "cross-encoder"
        return transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM

    def flags(self) -> list[object]:
        """What tells the recipe to do the same sums as stock.py."""
        flags: list[object] = ["--model", self.model, "--dropout", 0, "--schedule", "constant", "--warmup-steps", 0]
        if self.task != "sft":
            flags += ["--loss", "bce", "--group-size", GROUP, "--max-length", 1024 if CUDA else 256]
        if self.task == "yes-no":
            flags += ["--template", TEMPLATE, "--answers", "yes", "no"]
        return flags

    def rows(self, count: int) -> list[dict[str, Any]]:
        """Training rows. Lengths are log-normal: many short texts and a few long ones."""
        rng = np.random.default_rng(0)

        def text(median: int, most: int) -> str:
            length = min(rng.lognormal(np.log(median), 0.6), most)
            return " ".join(rng.choice(_WORDS, max(2, int(length if CUDA else length / 10))))

        def chat() -> dict[str, Any]:
            turns = [{"role": "user", "content": text(120, 700)}, {"role": "assistant", "content": text(280, 1300)}]
            return {"messages": turns}

        def group() -> dict[str, Any]:
            documents = [text(120, 460) for _ in range(GROUP)]
            return {"query": text(10, 40), "pos": documents[:1], "neg": documents[1:]}

        return [chat() if self.task == "sft" else group() for _ in range(count)]


def _tokenizer(is_encoder: bool) -> transformers.PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(_VOCABULARY)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_SPECIAL)
    if is_encoder:
        backend.post_processor = processors.TemplateProcessing(
            single="<start> $A <end>", pair="<start> $A <end> $B <end>", special_tokens=[("<start>", 1), ("<end>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<end>",
        chat_template=None if is_encoder else _CHAT,
        model_input_names=["input_ids", "attention_mask"],
    )


def make(work: Work) -> None:
    """Write the base model, and an adapter whose B is not zero, so that every weight of it has a gradient."""
    is_encoder = work.task == "cross-encoder"
    sizes = _SIZES[work.family] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if not CUDA:
        sizes |= _TOY if is_encoder else _TOY | {"num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(work.family, **sizes)
    with DEVICE:
        model = work.auto_class.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(work.model, max_shard_size="4GB")
    _tokenizer(is_encoder).save_pretrained(work.model)

    lora = peft.LoraConfig(
        r=16,
        lora_alpha=32,
        task_type="SEQ_CLS" if is_encoder else "CAUSAL_LM",
        target_modules=["Wqkv", "Wi", "Wo"] if is_encoder else "all-linear",
        modules_to_save=["head", "classifier"] if is_encoder else None,
    )
    with DEVICE:
        adapted = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.005)
    adapted.save_pretrained(work.adapter, save_embedding_layers=False)
