"""How `format-2/` was written. It runs against a checkout of 5eee48b, and no later one:

PYTHONPATH=OLD:OLD/tests python make.py FOLDER
"""

import os
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import rig
import tiny
from PIL import Image
from runs import FORMAT_2, SEARCH, SHARED


def write_data():
    for name, make in (("groups", tiny.groups), ("chats", tiny.chats), ("labels", tiny.labelled)):
        tiny.write(Path(f"{name}.jsonl"), make(9))
        tiny.write(Path(f"{name}-dev.jsonl"), make(7, seed=1))
    rng = random.Random(0)
    shown = tiny.groups(9)
    for at, row in enumerate(shown[::3]):
        Image.fromarray(np.random.default_rng(at).integers(0, 255, (32, 32, 3), dtype=np.uint8)).save(f"{at}.png")
        row["pos"] = [{"image": f"{at}.png"}]
    tiny.write(Path("pictures.jsonl"), shown)
    preferences = [
        {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": f"the {tiny.sentence(rng)}"}
        for row in tiny.chats(9)
    ]
    tiny.write(Path("preferences.jsonl"), preferences)
    tiny.write(Path("classes.jsonl"), [{"anchor": row["label"], "positive": row["text"]} for row in tiny.labelled(9)])
    long = [{"query": " ".join(rng.choices(tiny.WORDS, k=15)), "pos": ["cat"], "neg": ["a dog"]} for _ in range(9)]
    tiny.write(Path("long.jsonl"), long)
    masked = tiny.chats(9)
    for row in masked[1::2]:
        row["messages"][1]["step_loss_mask"] = 0
    tiny.write(Path("masks.jsonl"), masked)


def keep_ending(run, name):
    """What the release reached with no break."""
    ending = Path("expected", name)
    ending.mkdir(parents=True)
    for alias in ("best", "last"):
        for weights in (run / alias).glob("[am]*.safetensors"):
            shutil.copyfile(weights, ending / f"{alias}.safetensors")
    for record in ("metrics.jsonl", "trials.json"):
        if (run / record).exists():
            shutil.copyfile(run / record, ending / record)
    shutil.rmtree(run)


def write_runs():
    for name, (recipe, own) in FORMAT_2.items():
        options = SHARED | own | {"recipe": recipe}
        rig.launch(2, options | {"out": "whole"}, options | {"out": f"runs/{name}", "stop_at": 3})
        keep_ending(Path("whole"), name)


def carry_on_format_1():
    """A chat run that format 1 began, and that format 2 took one step further."""
    first = Path(__file__).parent / "format-1"
    shutil.copytree(first / "runs/sft", "runs/sft-from-format-1")
    moved = {"model": first / "llama", "train": "chats.jsonl", "dev": "chats-dev.jsonl"}
    rig.launch(2, moved | {"recipe": "lora_sft", "out": "runs/sft-from-format-1", "stop_at": 4})


def write_search():
    def search(out):
        command = ("python", rig.ROOT / "recipes/tune_search.py", "--out", out, *SEARCH)
        return rig.process(*command, log=os.devnull, cwd=".")

    def has_second_report():
        states = Path("runs/search/ray").glob("experiment_state*")
        return any("checkpoint_000001" in path.read_text() for path in states)

    with search("whole") as whole:
        assert whole.wait(600) == 0
    keep_ending(Path("whole"), "search")
    with search("runs/search"):
        rig.wait_for(has_second_report, 300)
        time.sleep(0.5)
    assert Path("runs/search/search.json").exists() and not Path("runs/search/best").exists()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    for kind in ("bert", "llama", "t5", "idefics3"):
        tiny.save(kind, Path(kind))
    write_data()
    write_runs()
    carry_on_format_1()
    write_search()
