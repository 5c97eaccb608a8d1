"""The folder that 5b01386 wrote, and comparisons with what it reached."""

import shutil
from pathlib import Path

import pytest
import rig

STORED = Path(__file__).parent / "stored"


def work_in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_ends_as_released(out, name):
    expected = STORED / "expected" / name
    for alias in ("best", "last"):
        rig.assert_close(rig.tensors(out / alias, "[am]*"), rig.tensors(expected, alias), 1e-4, name)
    for found, released in zip(rig.history(out), rig.history(expected), strict=True):
        assert found == pytest.approx(released, rel=1e-3, abs=1e-5), name
