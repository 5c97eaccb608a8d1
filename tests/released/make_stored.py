"""How `stored/` was written. It runs against a checkout of 5b01386, and no later one:

PYTHONPATH=OLD:OLD/tests python make_stored.py FOLDER
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import rig
import tiny
from runs import RUNS, SEARCH, SHARED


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
    for name, (recipe, own) in RUNS.items():
        options = SHARED | own | {"recipe": recipe}
        rig.launch(2, options | {"out": "whole"}, options | {"out": f"runs/{name}", "stop_at": 3})
        keep_ending(Path("whole"), name)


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
    assert json.loads(Path("runs/search/search.json").read_text()) and not Path("runs/search/best").exists()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    for kind in ("bert", "llama", "t5"):
        tiny.save(kind, Path(kind))
    for name, make in (("groups", tiny.groups), ("chats", tiny.chats), ("labels", tiny.labelled)):
        tiny.write(Path(f"{name}.jsonl"), make(9))
        tiny.write(Path(f"{name}-dev.jsonl"), make(7, seed=1))
    write_runs()
    write_search()
