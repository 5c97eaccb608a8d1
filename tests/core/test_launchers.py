"""The recipe as users start it: `deepspeed`, `torchrun` and `python`."""

import os
import re
import shutil
import signal
import socket
import subprocess

from engine.checkpoint import store
from engine.distributed import free_port, usable_cores

import psutil
import pytest
import rig

RECIPE = rig.ROOT / "recipes/lora_rerank.py"


@pytest.fixture
def argv(model, rows):
    return rig.words(
        {"model": model("bert"), "train": rows[0], "dev": rows[1], "batch_size": 4, "zero": 3, "out": "run"}
    )


@pytest.mark.slow
def test_ending_the_deepspeed_command_saves_and_torchrun_goes_on(argv, tmp_path):
    log, out = tmp_path / "log", tmp_path / "run"
    command = (
        "deepspeed",
        "--quiet",
        "--num_gpus=2",
        f"--master_port={free_port()}",
        RECIPE,
        *argv,
        "--max-steps",
        99999,
    )
    no_compiler = {"PATH": rig.BIN, "CXX": "false", "OMP_NUM_THREADS": ""}
    with rig.process(*command, log=log, cwd=tmp_path, **no_compiler) as launcher:
        rig.wait_for(lambda: len(rig.history(out)) > 2 or launcher.poll() is not None)
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        launcher.terminate()
        rig.wait_for(lambda: not rig.alive(descendants))  # the inner launcher too, so that the log is whole
    step, said = store.verify(out / "last")["step"], log.read_text()
    assert step == rig.history(out)[-1]["step"] > 0
    assert said.count(f"stopped by the end of the launcher, with step {step} saved") == 1
    assert re.search(rf"{max(1, usable_cores() // 2)} threads? a rank", said)
    assert "exits with return code = 75" in said
    launcher_lines = ("Setting accelerator", "[launch.py:")
    assert not [line for line in said.splitlines() if line[:1] == "[" and not any(x in line for x in launcher_lines)]

    with rig.process(
        "torchrun",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
        "--master-addr=127.0.0.1",
        RECIPE,
        "--out",
        "run",
        log=log,
        cwd=tmp_path,
    ) as launcher:
        rig.wait_for(lambda: rig.history(out)[-1]["step"] > step + 1 or launcher.poll() is not None)
        psutil.Process(launcher.pid).children()[-1].send_signal(signal.SIGINT)
        launcher.wait(60)
    assert f"resuming at step {step}" in log.read_text() and "stopped by SIGINT" in log.read_text()
    steps = [row["step"] for row in rig.history(out) if "lr" in row]
    assert steps == list(range(1, store.verify(out / "last")["step"] + 1))


@pytest.mark.slow
def test_two_hosts_of_which_only_the_first_has_the_run_folder(argv, tmp_path):
    hosts, port = [tmp_path / "first", tmp_path / "second"], free_port()
    options = dict(zip((word[2:] for word in argv[::2]), argv[1::2], strict=True)) | {"max_steps": 5, "dropout": 0.1}
    whole, _ = rig.launch(2, options | {"out": tmp_path / "whole"}, options | {"out": hosts[0] / "run", "stop_at": 2})
    hosts[1].mkdir()
    (tmp_path / "hostfile").write_text("localhost slots=1\n127.0.0.1 slots=1\n")

    def node(rank):
        command = (
            "deepspeed",
            f"--hostfile={tmp_path / 'hostfile'}",
            "--no_ssh",
            f"--node_rank={rank}",
            "--master_addr=127.0.0.1",
        )
        own = {"log": tmp_path / f"{rank}.log", "cwd": hosts[rank], "ZEROLOOP_CACHE": tmp_path / f"cache-{rank}"}
        return rig.process(*command, f"--master_port={port}", RECIPE, "--out", "run", **own)

    with node(0) as first, node(1) as second:
        assert (first.wait(120), second.wait(30)) == (0, 0), (tmp_path / "0.log").read_text()
    rig.assert_same_run(hosts[0] / "run", whole.out)
    assert not os.listdir(hosts[1]) and list((tmp_path / "cache-1/data").iterdir())


def test_plain_python_exits_with_the_documented_codes(argv, tmp_path):
    log = tmp_path / "log"
    assert rig.script(RECIPE, *argv, "--max-minutes", 1e-6, log=log, cwd=tmp_path) == 75
    assert "run the same command to go on" in log.read_text()
    log.unlink()
    with socket.create_server(("", 0)) as busy:
        place = {
            "RANK": 0,
            "LOCAL_RANK": 0,
            "WORLD_SIZE": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": busy.getsockname()[1],
        }
        assert rig.script(RECIPE, *argv, log=log, cwd=tmp_path, **place) == 2
    assert log.read_text() == f"error: port {place['MASTER_PORT']} is busy: give the launcher another --master_port\n"


@pytest.fixture
def two_hosts():
    """Two network namespaces with a cable between them. In each, the host's own name is a loopback address."""
    names = [f"zeroloop-{os.getpid()}-{host}" for host in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespaces")
    try:
        commands = [f"netns add {names[1]}", f"link add cable netns {names[0]} type veth peer cable netns {names[1]}"]
        for host, name in enumerate(names):
            commands += [f"-n {name} address add 192.0.2.{host + 1}/24 dev cable"]
            commands += [f"-n {name} link set cable up", f"-n {name} link set lo up"]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_hosts_whose_own_names_are_loopback_addresses_find_each_other(two_hosts, argv, tmp_path):
    def host(rank, master):
        place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": master, "MASTER_PORT": 29500}
        command = ("ip", "netns", "exec", two_hosts[rank], rig.BIN / "python", RECIPE, *argv)
        return rig.process(*command, log=tmp_path / "log", cwd=tmp_path, **place)

    with host(0, "127.0.1.1") as first, host(1, "192.0.2.1") as second:  # as the master's name resolves on each
        assert (first.wait(200), second.wait(30)) == (0, 0), (tmp_path / "log").read_text()
    assert store.verify(tmp_path / "run/last")["step"] == 3
