"""Timing libraries side by side: each in a process of its own, all on the same core."""

import importlib
import multiprocessing
import os
import resource
import time
from typing import Any, NamedTuple

from benchmarks.speed.workloads import Workload


class Entry(NamedTuple):
    library: str
    options: dict[str, Any] = {}  # noqa: RUF012
    cores: int = 1


def _serve(connection: Any, entry: Entry, work: Workload, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for one thread
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-entry.cores :])
    module = importlib.import_module(f"benchmarks.speed.with_{entry.library}")
    start, run = time.perf_counter(), None
    while connection.recv():
        start = start if run is None else time.perf_counter()
        run = run or getattr(module, work.task)(work, **entry.options)
        units = run()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        connection.send((time.perf_counter() - start, units, peak))


class Worker:
    def __init__(self, entry: Entry, work: Workload, **variables: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, entry, work, variables), daemon=True
        )
        self._process.start()
        theirs.close()

    def run(self) -> tuple[float, int, float]:
        """Seconds, units of work and peak MiB. The first run's seconds include all but imports."""
        self._connection.send(True)
        return self._connection.recv()

    def close(self) -> None:
        self._connection.send(False)
        self._process.join()


def compare(entries: dict[str, tuple[Entry, Workload]], rounds: int = 4) -> dict[str, Any]:
    """Each entry's best microseconds a unit, over rounds that take turns, and its peak MiB."""
    workers = {}
    for name, (entry, work) in entries.items():
        workers[name] = Worker(entry, work)
        workers[name].run()
    timings = [{name: worker.run() for name, worker in workers.items()} for _ in range(rounds)]
    for worker in workers.values():
        worker.close()
    return {
        name: {
            "microseconds": min(1e6 * found[name][0] / found[name][1] for found in timings),
            "memory": timings[-1][name][2],
        }
        for name in workers
    }
