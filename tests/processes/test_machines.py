"""Two `torchrun` agents that share no files lose a worker, and go on from their checkpoints."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.processes import machine_job

pytestmark = pytest.mark.slow

LAUNCH_SECONDS = 300
SECONDS_TO_NOTICE = 60


class Machine(NamedTuple):
    address: str
    interface: str
    enter: tuple[str, ...] = ()  # put before a command, to run it on this machine


@contextmanager
def loopback():
    yield [Machine("127.0.0.1", "lo0" if sys.platform == "darwin" else "lo")] * 2


@contextmanager
def namespaces():
    """Two private networks with one wire between them, and none to the host."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"Network namespaces need {', '.join(missing)}.")
    with ExitStack() as stack:

        def hold(*unshare):
            """A namespace lasts as long as this `cat`, which ends when its input is closed."""
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [*unshare, "--net", "sh", "-c", "echo ready && exec cat"]
            holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            if not holder.stdout.readline():
                pytest.skip(f"This system refuses network namespaces: {holder.stderr.read()}")
            enter = ("nsenter", f"--target={holder.pid}", "--user", "--net")
            return holder.pid, (*enter, "--preserve-credentials")

        _, first = hold("unshare", "--user", "--map-root-user")
        pid, second = hold(*first, "unshare")
        wire = f"ip link add name wire type veth peer name wire netns {pid}"
        made = subprocess.run([*first, *wire.split()], capture_output=True, text=True)
        if made.returncode:
            pytest.skip(f"This system refuses a veth pair: {made.stderr}")
        machines = [Machine("10.213.0.1", "wire", first), Machine("10.213.0.2", "wire", second)]
        for address, _, enter in machines:
            for step in (f"addr add {address}/30 dev wire", "link set wire up", "link set lo up"):
                subprocess.run([*enter, "ip", *step.split()], check=True)
        yield machines


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def launched(machines, folders, *arguments):
    """The agents. Their ranks are fixed, because each finds its checkpoints on its own disk."""
    master = [f"--master-addr={machines[0].address}", f"--master-port={free_port()}"]
    agents = []
    try:
        for rank, (machine, folder) in enumerate(zip(machines, folders, strict=True)):
            place = ["--nnodes=2", f"--node-rank={rank}", f"--local-addr={machine.address}"]
            torchrun = [sys.executable, "-m", "torch.distributed.run", *place, *master]
            variables = {
                "GLOO_SOCKET_IFNAME": machine.interface,
                "OMP_NUM_THREADS": "1",
                "PYTHONPATH": str(Path(__file__).parents[2]),
                "TMPDIR": str(folder),
            }
            command = [*machine.enter, *torchrun, "-m", machine_job.__name__, *arguments]
            with (folder / "log").open("w") as log:
                options = {"cwd": folder, "env": os.environ | variables}
                agents.append(subprocess.Popen(command, stdout=log, stderr=log, **options))
        yield agents
    finally:
        for agent in agents:
            agent.terminate()  # it then ends its worker, which a kill would leave behind
        for agent in agents:
            agent.wait()


def exit_codes(agents):
    """Once one agent has ended, the other has little time to follow. `None` if it still runs."""
    for seconds, enough in ((LAUNCH_SECONDS, any), (SECONDS_TO_NOTICE, all)):
        deadline = time.monotonic() + seconds
        while not enough(a.poll() is not None for a in agents) and time.monotonic() < deadline:
            time.sleep(0.1)
    return [agent.poll() for agent in agents]


def logs(folders):
    return "\n".join(
        f"{folder.name}:\n{(folder / 'log').read_text()[-5000:]}" for folder in folders
    )


# Shared data lose the second worker between two messages. Spread chains lose the first, which
# the other learns only when its own chain is done.
@pytest.mark.parametrize(
    ("network", "fatal", "victim"), [(loopback, "SVI", 1), (namespaces, "NUTS", 0)]
)
def test_a_job_that_loses_a_worker_ends_and_then_resumes(
    network, fatal, victim, tmp_path, subtests
):
    folders = [tmp_path / f"machine-{rank}" for rank in range(2)]
    for folder in folders:
        folder.mkdir()
    with network() as machines:
        with launched(machines, folders, "crash", fatal, str(victim)) as agents:
            codes = exit_codes(agents)
        assert (folders[victim] / "killed").exists(), logs(folders)
        assert None not in codes, f"A machine hangs.\n{logs(folders)}"
        assert 0 not in codes, logs(folders)
        assert (folders[1 - victim] / "failure").exists(), logs(folders)  # its worker raised
        with launched(machines, folders, "resume") as agents:
            assert exit_codes(agents) == [0, 0], logs(folders)
    unbroken, resumed = (
        [torch.load(folder / file) for folder in folders] for file in ("unbroken.pt", "resumed.pt")
    )
    for name in machine_job.WORKS:
        with subtests.test(f"both machines end as an unbroken run: {name}"):
            for found in (unbroken[1], *resumed):
                expected = unbroken[0][name]["draws"]
                torch.testing.assert_close(found[name]["draws"], expected, rtol=0, atol=0)
        with subtests.test(f"only a part of the work was left: {name}"):
            left = [resumed[rank][name]["calls"] / unbroken[rank][name]["calls"] for rank in (0, 1)]
            assert left[victim] > 0.2  # the other may have finished its own chain
            assert max(left) < 0.75
