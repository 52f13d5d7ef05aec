"""A stand-in for an accelerator: the CPU's arithmetic under a GPU's rules.

Tensors and generators of the device and of the CPU do not mix, `.numpy()` fails, and recurrent
layers have the limits of cuDNN. Without float64 it is like MPS. It says nothing of speed, of
Inductor, or of the operators that a real device lacks.

A process cannot get rid of a device again, so `install` belongs in a child process.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from torch import nn

NAME = "standin"
COMPILER = shutil.which("g++")
_SOURCE = Path(__file__).with_suffix(".cpp")


def built():
    """The path of the library, which is compiled once for each source and version of torch."""
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
    flags += ["-lc10", "-ltorch_cpu"]
    digest = hashlib.sha256(f"{_SOURCE.read_text()}{flags}{torch.__version__}".encode())
    folder = Path(tempfile.gettempdir(), f"pyrobnn-standin-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"{digest.hexdigest()[:16]}.so"
    with FileLock(folder / "lock"):
        if not library.exists():
            subprocess.run([COMPILER, _SOURCE, *flags, "-o", folder / "unfinished"], check=True)
            (folder / "unfinished").rename(library)
    return library


def install(library, has_float64):
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(library)
    torch.ops.standin.offer_float64(has_float64)
    generator, module = torch.ops.standin.default_generator(), ModuleType(NAME)
    # Only what torch.mps has too, and what torch itself requires.
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_rng_state=lambda device=0: generator.get_state(),
        set_rng_state=lambda state, device=0: generator.set_state(state),
        current_device=lambda: 0,
        manual_seed_all=generator.manual_seed,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16],
    )
    torch._register_device_module(NAME, module)
    # Torch prints a tensor by way of float64, unless it knows the device to have none.
    torch._tensor_str.tensor_totype = lambda tensor: tensor.cpu().double()
    torch.autograd.set_multithreading_enabled(False)
    for name, kernel in _KERNELS.items():
        torch.library.impl(f"aten::{name}", "PrivateUse1", kernel)
    nn.modules.module.register_module_forward_hook(_as_cudnn_would)


@contextmanager
def drawing_as_the_cpu():
    """The device and the CPU take turns on one stream, so a seeded run is the same on both."""
    torch.ops.standin.draw_from(torch.default_generator)
    try:
        yield
    finally:
        torch.ops.standin.draw_from(torch.Generator())


def _dropout(tensor, rate, is_training):
    """The CPU's kernel would draw from the CPU's generator."""
    kept = torch.empty_like(tensor).bernoulli_(1 - rate)
    return tensor * (kept / (1 - rate)), kept.bool()


def _batch_norm(tensor, weight, bias, mean, variance, *settings):
    """By a twin whose schema admits that it writes the statistics, so that they come back."""
    statistics = () if mean is None else (mean, variance)
    return torch.ops.aten._native_batch_norm_legit(tensor, weight, bias, *statistics, *settings)


def _index(tensor, indices):
    """Indices may come from the CPU, but a tensor there takes none from the device."""
    if tensor.is_cpu:
        raise RuntimeError("aten::index mixes devices: `self` is on the CPU.")
    on_cpu = [index if index is None else index.cpu() for index in indices]
    return torch.ops.aten.index(tensor.cpu(), on_cpu).to(tensor.device)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    """Where CUDA does without cuDNN it uses this operator, which has no forward derivative."""
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, keep, new, leave = gates.chunk(4, 1)
    enter, keep, new, leave = enter.sigmoid(), keep.sigmoid(), new.tanh(), leave.sigmoid()
    cell = keep * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat([enter, keep, new, leave], 1)


def _lstm_cell_backward(of_hidden, of_cell, before, after, gates, has_bias):
    enter, keep, new, leave = gates.chunk(4, 1)
    of_hidden, of_cell = (0 if slope is None else slope for slope in (of_hidden, of_cell))
    of_cell = of_cell + of_hidden * leave * (1 - after.tanh() ** 2)
    parts = [
        of_cell * new * enter * (1 - enter),
        of_cell * before * keep * (1 - keep),
        of_cell * enter * (1 - new**2),
        of_hidden * after.tanh() * leave * (1 - leave),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * keep, of_gates.sum(0) if has_bias else None


_KERNELS = {
    "native_batch_norm": _batch_norm,
    "native_dropout": _dropout,
    "index.Tensor": _index,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
}


class _LimitsOfCudnn(torch.autograd.Function):
    """The identity, with no derivative but one backward pass in training mode."""

    @staticmethod
    def forward(context, output, is_training):
        context.is_training = is_training
        return output.clone()

    @staticmethod
    def backward(context, slope):
        if not context.is_training or torch.is_grad_enabled():
            raise RuntimeError("cuDNN differentiates a recurrent layer once, in training mode.")
        return slope, None


def _as_cudnn_would(layer, inputs, outputs):
    if isinstance(layer, nn.RNNBase) and torch.backends.cudnn.enabled and not outputs[0].is_cpu:
        return _LimitsOfCudnn.apply(outputs[0], layer.training), outputs[1]
    return None
