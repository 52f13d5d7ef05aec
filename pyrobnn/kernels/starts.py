"""Where chains begin: one flat, unconstrained point each, no two alike."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobnn import checks, data, sites
from pyrobnn.engine.batching import join
from pyrobnn.engine.potential import Potential
from pyrobnn.engine.program import CompileMode
from pyrobnn.engine.structure import Start, default_start, inspect_model, prior_draw
from pyrobnn.errors import NonFiniteError
from pyrobnn.optimize import find_mode
from pyrobnn.posterior import Posterior
from pyrobnn.randomness import forked_random_state

_JITTER = 0.1  # of a tensor's typical value
_SMALLEST_NORM = 0.1  # so that a tensor of zeros moves too


def starting_points(potential: Potential, init: Any, chains: int, compile: CompileMode) -> Tensor:
    """`init` is as in `pyrobnn.MCMC`."""
    layout = potential.layout
    if init is None or isinstance(init, str):
        checks.one_of("init", init, (None, "network", "prior", "map"))
        free = _from_model(potential, prior_draw if init == "prior" else default_start, chains)
        if init == "map":
            first = layout.flatten(free)[:1]
            check_starts(potential, first)
            free = layout.split(find_mode(potential, first, compile).expand(chains, -1))
        elif init != "prior":
            suggested = [
                n for n, s in potential.structure.latents.items() if sites.START in s["infer"]
            ]
            free.update({name: _jittered(potential, name, free[name]) for name in suggested})
    else:
        free = _from_model(potential, default_start, chains)
        free.update(layout.unconstrain(_given_values(potential, init, chains, free)))
    for name, values in free.items():
        repeats = torch.tensor(
            [any(torch.equal(v, w) for w in values[:i]) for i, v in enumerate(values)]
        )
        if repeats.any():
            free[name] = values.clone()
            free[name][repeats] = _jittered(potential, name, values)[repeats]
    start = layout.flatten(free)
    check_starts(potential, start)
    return start


def _from_model(potential: Potential, start: Start, chains: int) -> dict[str, Tensor]:
    runs = [
        inspect_model(potential.frozen.model, potential.example_call, start) for _ in range(chains)
    ]
    return potential.layout.unconstrain(join(torch.stack, [run.starts() for run in runs]))


def _jittered(potential: Potential, name: str, values: Tensor) -> Tensor:
    if name in potential.layout.bijections:
        return values + _JITTER * torch.randn_like(values)
    spread = (
        _JITTER * (float(values.square().mean()) + _SMALLEST_NORM**2 / values[0].numel()) ** 0.5
    )
    return values + spread * torch.randn_like(values)


def _given_values(
    potential: Potential, init: Any, chains: int, like: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    call, shapes = potential.example_call, potential.layout.shapes
    if callable(init):
        model = potential.frozen.model
        init = Posterior.from_guide(model, init, *call.args, num_samples=chains, **call.kwargs)
    if isinstance(init, Posterior):
        init = init.sample(chains)
    if not isinstance(init, Mapping):
        raise TypeError(
            "init must be 'network', 'prior', 'map', a guide, a Posterior or a dict of values; "
            f"got {type(init).__name__}."
        )
    values = {}
    for name, given in init.items():
        if name not in shapes:
            raise ValueError(f"init names {name!r}, but the latent sites are {list(shapes)}.")
        value = data.as_tensor(given, f"init[{name!r}]").detach().to(like[name])
        if value.shape not in (shapes[name], (chains, *shapes[name])):
            raise ValueError(
                f"init[{name!r}] has shape {tuple(value.shape)}; it needs {tuple(shapes[name])}, "
                f"or {(chains, *shapes[name])} for a value in each chain."
            )
        values[name] = value.expand(chains, *shapes[name])
    return values


def check_starts(potential: Potential, start: Tensor) -> None:
    with forked_random_state():
        batches = potential.draw_batches((len(start),))
        value, gradient = potential.value_and_gradient(start, *batches)
        if all(tensor.isfinite().all() for tensor in (start, value, gradient)):
            return
        site, what = potential.blame(start, *batches)
    raise NonFiniteError(
        f"A chain cannot start: the {what} of site {site!r} is non-finite there. Check that the "
        "start is inside the site's support and that the data are of a moderate scale.",
        0,
        site,
    )
