"""The runs that `stored/` holds half-finished, as flags with paths from that folder."""

SHARED = {"batch_size": 4, "max_steps": 6, "eval_every": 2, "lr": 0.02, "eps": 1e-3, "dropout": 0, "keep": 1}
RANKING = {"train": "groups.jsonl", "dev": "groups-dev.jsonl", "group_size": 3}
RUNS = {
    "cross-encoder": ("lora_rerank", RANKING | {"model": "bert", "lora_rank": 2, "zero": 1}),
    "yes-no": ("lora_rerank", RANKING | {"model": "llama", "lora_rank": 2, "zero": 3, "listwise": 2}),
    "full": ("lora_rerank", RANKING | {"model": "llama", "full": True, "zero": 2}),
    "sft": ("lora_sft", {"model": "llama", "train": "chats.jsonl", "dev": "chats-dev.jsonl", "lora_rank": 2}),
    "prompt": (
        "prompt_tune",
        {"model": "t5", "train": "labels.jsonl", "dev": "labels-dev.jsonl", "kind": "residual", "mlp_size": 5},
    ),
}
SEARCH = [
    *("--space", "lr=0.02,0.001", "--search", "grid", "--no-asha", "--threads", "2", "--"),
    *("--model", "bert", "--train", "groups.jsonl", "--dev", "groups-dev.jsonl", "--batch-size", "4"),
    *("--lora-rank", "2", "--eps", "1e-3", "--max-steps", "120", "--eval-every", "40"),
]
