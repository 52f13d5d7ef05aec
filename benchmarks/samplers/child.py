"""One run, in a process that has imported no sampler yet."""

import os
import tempfile

from benchmarks.samplers.problem import Problem

PEERS = {"NumPyro NUTS": "nuts", "BlackJAX MCLMC": "mclmc"}


def in_this_process(method: str, name: str, seed: int) -> list[dict[str, float]]:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    problem = Problem.of(name, 0)
    if method in PEERS:
        from benchmarks.samplers import with_jax

        return list(getattr(with_jax, PEERS[method])(problem))
    # Importing torch reads the cache's place, so that must wait until here.
    with tempfile.TemporaryDirectory() as cache:
        if method in ("MILE", "MCLMC"):
            os.environ.update(PYROBNN_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache)
            tempfile.tempdir = cache
        from benchmarks.samplers import with_pyrobnn

        return list(with_pyrobnn.run(with_pyrobnn.METHODS[method], problem, seed))
