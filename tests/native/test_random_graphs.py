"""Random programs give in C what they give in torch, whatever builds and runs the C."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pyrobnn.native import build
from tests.native.random_graphs import ROW_COUNTS, check

pytestmark = pytest.mark.native
SANITIZERS = "gcc -fsanitize=address,undefined -fno-sanitize-recover=all -g"


def in_a_process(*arguments, **variables):
    root, environment = Path(__file__).parents[2], {**os.environ, **variables}
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=root,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]


@pytest.mark.parametrize("seed", range(66))
def test_a_random_program(seed):
    graph, rows = check(seed).graph, ROW_COUNTS[seed % len(ROW_COUNTS)]
    assert graph.rows == rows or seed % 3 == 0 or rows < 63, "its rows are apart, but not tiled"


@pytest.mark.parametrize("shape", [(16, 32), (64, 32)], ids=["as NEON", "as AVX-512"])
def test_other_vectors_and_numbers_of_registers(monkeypatch, shape):
    own = build.processor()
    monkeypatch.setattr(build, "processor", lambda: build.Processor(*shape, own.flags))
    for seed in range(100, 111):
        check(seed)


def test_the_compiler_that_comes_as_a_wheel(tmp_path):
    pytest.importorskip("ziglang")
    in_a_process("tests.native.random_graphs", "200", "211", PATH=str(tmp_path), CC="")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC on Linux")
@pytest.mark.parametrize(
    "job",
    [
        ("tests.native.random_graphs", "300", "333"),
        ("pytest", "-qs", "tests/native/test_methods.py", "-k", "as_the_graph or threads"),
    ],
    ids=["random programs", "whole methods"],
)
def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path, job):
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    in_a_process(*job, CC=SANITIZERS, PYROBNN_CACHE=str(tmp_path), **variables)
