"""Outputs appear whole or not at all."""

import os
import threading

from engine import files
from engine.errors import UserError

import pytest


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.mark.parametrize("folder", [False, True])
def test_a_failed_write_leaves_nothing(tmp_path, folder):
    def fail():
        with files.replacing(tmp_path / "out", folder) as scratch:
            (scratch / "part" if folder else scratch).write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert list(tmp_path.iterdir()) == []


def test_new_files_get_the_umask_and_a_replaced_one_keeps_its_mode(tmp_path, umask):
    with files.replacing(tmp_path / "deep/model", folder=True) as stage:
        (stage / "weights").touch(0o600)
    assert (tmp_path / "deep/model").stat().st_mode & 0o777 == 0o750
    assert (tmp_path / "deep/model/weights").stat().st_mode & 0o777 == 0o640
    (tmp_path / "private").touch(0o600)
    files.write_text(tmp_path / "private", "new")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("folder", [False, True])
def test_a_symlink_is_written_through(tmp_path, folder):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with files.replacing(tmp_path / "link", folder) as scratch:
        (scratch / "part" if folder else scratch).write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / ("real/part" if folder else "real")).read_text() == "new"


def test_the_second_of_two_writers_of_a_folder_is_refused_and_the_first_is_whole(tmp_path):
    def both():
        with files.replacing(tmp_path / "out", folder=True) as slow:
            (slow / "slow").touch()
            with files.replacing(tmp_path / "out", folder=True) as quick:
                (quick / "quick").touch()

    with pytest.raises(UserError, match="not an empty folder"):
        both()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "quick"]


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=files.write_text, args=(tmp_path / "pipe", "text"))
    writer.start()
    assert (tmp_path / "pipe").read_text() == "text"
    writer.join()
    assert (tmp_path / "pipe").is_fifo()
