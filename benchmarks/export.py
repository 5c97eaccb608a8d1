"""The memory that `zeroloop export` takes, against the model's size: in memory, and as on a host that is too small.

python -m benchmarks.export --layers 64
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from engine import distributed
from engine.models import export, on_disk
from engine.sft.export import job

import peft
import psutil
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

MEGABYTE = 1 << 20


def save_checkpoint(folder: Path, layers: int) -> None:
    """A random Llama in bf16 as `base`, and an adapter on all its linear layers as `adapter`."""
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=512, intermediate_size=2048, num_attention_heads=8, num_hidden_layers=layers
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "base")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    lora = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(str(folder / "adapter"))


def own_memory() -> int:
    """This process's resident bytes, without those that files hold, which the system takes back when it needs to."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(folder: Path, way: str) -> None:
    """Export the checkpoint in `folder`, and print by how much the memory grew at most."""
    if way == "on-disk":
        on_disk.host_memory = lambda: 0
        on_disk.SHARD_BYTES = 32 * MEGABYTE  # a small model stands for one of many shards
    samples = [own_memory()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(own_memory())

    threading.Thread(target=watch, daemon=True).start()
    checkpoint = folder / "adapter"
    export.export(lambda: job(checkpoint), checkpoint, folder / way, "bf16")
    done.set()
    size = (folder / "base/model.safetensors").stat().st_size
    print(f"{way}: {(max(samples) - samples[0]) // MEGABYTE} MB at the peak, for a model of {size // MEGABYTE} MB")


def main() -> None:
    """Each way is measured in a process of its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64, help="of 8 MB each")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    distributed.quiet()
    if arguments.measure:
        folder, way = arguments.measure
        measure(Path(folder), way)
        return
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder), arguments.layers)
        # glibc gives a large model's freed tensors back at once. This makes it do so with these small ones too.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
        for way in ("in-memory", "on-disk"):
            subprocess.run([sys.executable, "-m", "benchmarks.export", "--measure", folder, way], check=True)


if __name__ == "__main__":
    main()
