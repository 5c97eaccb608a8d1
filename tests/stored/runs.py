"""The runs that each format's folder holds half-finished, as flags with paths from that folder."""

import sys
from pathlib import Path

FORMAT_1_FOLDER = Path(__file__).parent / "format-1"
FORMAT_2_FOLDER = Path(__file__).parent / "format-2"

SHARED = {"batch_size": 4, "max_steps": 6, "eval_every": 2, "lr": 0.02, "eps": 1e-3, "dropout": 0, "keep": 1}
RANKING = {"train": "groups.jsonl", "dev": "groups-dev.jsonl", "group_size": 3}
CHATS = {"model": "llama", "train": "chats.jsonl", "dev": "chats-dev.jsonl", "lora_rank": 2}
PICTURES = {"train": "pictures.jsonl", "dev": "pictures.jsonl", "image_tokens": 16}
PICTURES["template"] = "<|im_start|>Query:{query}\nDocument:{document}<|im_end|>\n"
FORMAT_1 = {
    "cross-encoder": ("lora_rerank", RANKING | {"model": "bert", "lora_rank": 2, "zero": 1}),
    "yes-no": ("lora_rerank", RANKING | {"model": "llama", "lora_rank": 2, "zero": 3, "listwise": 2}),
    "full": ("lora_rerank", RANKING | {"model": "llama", "full": True, "zero": 2}),
    "sft": ("lora_sft", CHATS),
    "prompt": (
        "prompt_tune",
        {"model": "t5", "train": "labels.jsonl", "dev": "labels-dev.jsonl", "kind": "residual", "mlp_size": 5},
    ),
}
FORMAT_2 = FORMAT_1 | {
    "pictures": ("lora_rerank", PICTURES | {"model": "idefics3", "lora_rank": 2, "zero": 3}),
    "embedder": ("lora_embed", RANKING | {"model": "bert", "lora_rank": 2}),
    "dpo": ("lora_dpo", CHATS | {"train": "preferences.jsonl", "dev": "preferences.jsonl"}),
    # Each of these depends on a default that has since changed.
    "classes": ("lora_embed", {"model": "bert", "train": "classes.jsonl", "lora_rank": 2}),
    "long-queries": ("lora_rerank", {"model": "bert", "train": "long.jsonl", "lora_rank": 2, "max_length": 24}),
    "long-prompts": ("lora_sft", CHATS | {"max_length": 14}),
    "masks": ("lora_sft", CHATS | {"train": "masks.jsonl"}),
    "no-data": ("lora_rerank", {"model": "bert", "lora_rank": 2, "dev_queries": 4, "max_length": 64}),
}
SEARCH = [
    *("--space", "lr=0.02,0.001", "--search", "grid", "--no-asha", "--threads", "2", "--"),
    *("--model", "bert", "--train", "groups.jsonl", "--dev", "groups-dev.jsonl", "--batch-size", "4"),
    *("--lora-rank", "2", "--eps", "1e-3", "--max-steps", "120", "--eval-every", "40"),
]


def has_the_stored_library():
    """The "no-data" run read Python's standard library, which differs between versions."""
    return sys.version_info[:3] == (3, 11, 7)
