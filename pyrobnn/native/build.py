"""From C source to a loaded library, by way of a cache on disk that is keyed by content."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import torch

_FLAGS = (
    *("-std=gnu11", "-O2", "-shared", "-fPIC", "-pipe", "-w", "-g0", "-pthread"),
    # None of these changes a result: NaN, infinities and the order of sums are kept.
    *("-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-fopenmp-simd"),
)


class BuildError(Exception):
    """The message says what is missing, and how to supply it."""


class Processor(NamedTuple):
    vector_bytes: int
    registers: int
    flags: Sequence[str]


@cache
def processor() -> Processor:
    """The instructions that torch has chosen, which the variable ATEN_CPU_CAPABILITY can lower."""
    found, avx2 = torch.backends.cpu.get_cpu_capability(), ("-mavx2", "-mfma")
    if found == "AVX512":
        return Processor(64, 32, (*avx2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"))
    if found == "AVX2":
        return Processor(32, 16, avx2)
    return Processor(16, 32 if platform.machine().lower() in ("arm64", "aarch64") else 16, ())


@cache
def fixed_source(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def compiler() -> list[str]:
    """The one that `CC` names, or else the system's, or else that of the package ziglang."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for name, *options in [chosen] if chosen else (["cc"], ["gcc"], ["clang"]):
        if path := shutil.which(name):
            return [path, *options]
    if chosen:
        raise BuildError(f"the variable CC names {chosen[0]!r}, which is no program")
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc", "-fno-sanitize=undefined"]
    raise BuildError('there is no C compiler; install one, or pyrobnn\'s extra "compiler"')


def cache_folder() -> Path:
    """Whoever can write to it can run code in this process, so only its owner may."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pyrobnn")
    folder = Path(os.environ.get("PYROBNN_CACHE") or usual).expanduser().resolve()
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise BuildError(
            f"others can write to the cache {folder}; set PYROBNN_CACHE to a folder of your own"
        )
    return folder


def library(source: str) -> ctypes.CDLL:
    command = [*compiler(), *_FLAGS, *processor().flags]
    program = os.stat(command[0])
    identity = repr((source, command, platform.machine(), program.st_size, program.st_mtime_ns))
    try:
        path = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:40]}.so"
        if not _is_whole(path):
            _compile(source, command, path)
        return ctypes.CDLL(str(path))
    except (OSError, RuntimeError) as error:
        raise BuildError(f"the cache cannot be used ({error}); set PYROBNN_CACHE") from error


def _is_whole(path: Path) -> bool:
    """A library ends with its own digest, since loading a damaged one would crash the process."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _compile(source: str, command: Sequence[str], path: Path) -> None:
    """In a folder of its own, so that processes that build the same code do not meet."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        code, built = Path(folder, "code.c"), Path(folder, "code.so")
        code.write_text(source, encoding="utf-8")
        done = subprocess.run([*command, code, "-o", built, "-lm"], capture_output=True)
        if done.returncode:
            message = done.stderr.decode(errors="replace").strip()[:300]
            raise BuildError(f"the C compiler failed ({message})")
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())
        built.chmod(stat.S_IRWXU)
        built.replace(path)
