"""Where chains begin: one flat, unconstrained point each, no two alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn.core import checks, data
from pyrobnn.core.calls import Model
from pyrobnn.core.data import join
from pyrobnn.core.randomness import forked_random_state
from pyrobnn.engine.program import CompileMode
from pyrobnn.errors import NonFiniteError, warn
from pyrobnn.posterior import Posterior
from pyrobnn.primitives import sites
from pyrobnn.run.descent import find_mode
from pyrobnn.target.frozen import ModelState
from pyrobnn.target.initial_values import Start, default_start, prior_draw, shuffled_start
from pyrobnn.target.layout import Layout
from pyrobnn.target.potential import Potential
from pyrobnn.target.structure import inspect_model

_JITTER = 0.1  # of a tensor's typical value
_SMALLEST_NORM = 0.1  # so that a tensor of zeros moves too


@dataclass(frozen=True)
class Optimised:
    """A value for `init` that starts each chain from a separately optimised network.

    Each chain shuffles the entries of every weight tensor, which gives a new initialisation, and
    then climbs the log posterior with Adam. The chains therefore tend to start in different modes.
    `init="optimised"` stands for `Optimised()`.

    Args:
        steps: The number of Adam steps. The default is 1,000.
        learning_rate: Adam's learning rate, which falls to zero by the last step. The default is
            0.02.

    Raises:
        ValueError: If either setting is not positive.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(20, 2), torch.randn(20)
        >>> model = pyrobnn.BNN(torch.nn.Linear(2, 1))
        >>> kernel, start = pyrobnn.kernels.MALA(model, 1e-3), pyrobnn.Optimised(steps=10)
        >>> mcmc = pyrobnn.MCMC(kernel, 3, num_chains=2, init=start, progress=False).run(x, y)
        >>> mcmc.last_state["weight"].shape
        torch.Size([2, 1, 2])
    """

    steps: int = 1000
    learning_rate: float = 0.02

    def __post_init__(self) -> None:
        checks.count("steps", self.steps)
        checks.positive("learning_rate", self.learning_rate)


# A name, a guide, a posterior or the sites' values; see `pyrobnn.MCMC`.
Init = str | Optimised | Callable[..., Any] | Posterior | Mapping[str, Any] | None


def learned_state(model: Model, init: Init) -> ModelState | None:
    return init._state_for(model) if isinstance(init, Posterior) else None


def described(init: Init) -> str | Optimised | None:
    """As far as a checkpoint compares it."""
    return init if isinstance(init, str | Optimised | None) else "given values"


def check_kind(init: Init) -> None:
    if isinstance(checks.instance("init", init), str):
        checks.one_of("init", init, (None, "network", "fresh", "prior", "map", "optimised"))


def starting_points(
    potential: Potential, init: Init, chains: int, compile: CompileMode, own: slice = slice(None)
) -> Tensor:
    """For the chains that are this process's `own`. `init` is as in `pyrobnn.MCMC`."""
    layout = potential.layout
    check_kind(init)
    if isinstance(init, str) and init == "optimised":
        init = Optimised()
    if isinstance(init, Optimised):
        fresh, own = (
            layout.flatten(_from_model(potential, shuffled_start, chains))[own],
            slice(None),
        )
        check_starts(potential, fresh)
        free = layout.split(find_mode(potential, fresh, compile, init.steps, init.learning_rate))
    elif init is None or isinstance(init, str):
        named: dict[Any, Start] = {"prior": prior_draw, "fresh": shuffled_start}
        free = _from_model(potential, named.get(init, default_start), chains)
        if init == "map":
            first = layout.flatten(free)[:1]
            check_starts(potential, first)
            free = layout.split(find_mode(potential, first, compile).expand(chains, -1))
        elif init not in named:
            suggested = [
                n for n, s in potential.structure.latents.items() if sites.START in s["infer"]
            ]
            free.update({name: _jittered(layout, name, free[name]) for name in suggested})
    else:
        free = _from_model(potential, default_start, chains)
        free.update(layout.unconstrain(_given_values(potential, init, chains, free)))
    start = layout.flatten({name: jitter_duplicates(layout, name, v) for name, v in free.items()})[
        own
    ]
    check_starts(potential, start)
    return start


def jitter_duplicates(layout: Layout, name: str, values: Tensor) -> Tensor:
    """`values`, one for each chain, with any that repeats another moved a little."""
    _, group = values.reshape(len(values), -1).unique(dim=0, return_inverse=True)
    ordered, order = group.sort(stable=True)
    repeats = torch.zeros_like(group, dtype=torch.bool)
    repeats[order[1:]] = ordered.diff() == 0
    if not repeats.any():
        return values
    apart = values.clone()
    apart[repeats] = _jittered(layout, name, values)[repeats]
    return apart


def _from_model(potential: Potential, start: Start, chains: int) -> dict[str, Tensor]:
    runs = [
        inspect_model(potential.frozen.model, potential.example_call, start) for _ in range(chains)
    ]
    return potential.layout.unconstrain(join(torch.stack, [run.starts() for run in runs]))


def _jittered(layout: Layout, name: str, values: Tensor) -> Tensor:
    if name in layout.bijections:
        return values + _JITTER * torch.randn_like(values)
    spread = (
        _JITTER * (float(values.square().mean()) + _SMALLEST_NORM**2 / values[0].numel()) ** 0.5
    )
    return values + spread * torch.randn_like(values)


def _given_values(
    potential: Potential, init: Init, chains: int, like: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    call, shapes = potential.example_call, potential.layout.shapes
    if callable(init):
        model = potential.frozen.model
        init = Posterior.from_guide(model, init, *call.args, num_samples=chains, **call.kwargs)
    if isinstance(init, Posterior):
        _warn_of_lost_training(potential, init)
        summed = potential.structure.summed.names
        init = {n: v for n, v in init._chain_starts(chains).items() if n not in summed}
    if not isinstance(init, Mapping):
        raise TypeError(
            "init must be 'network', 'fresh', 'prior', 'map', 'optimised', a guide, a Posterior or "
            f"a dict of values; got {type(init).__name__}."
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


def _warn_of_lost_training(potential: Potential, init: Posterior) -> None:
    own = potential.frozen
    fits = [leaf._frozen.tensors for leaf in init._leaves()]
    lost = [
        key.rpartition(":")[2]
        for key in sorted(own.trained)
        if all(
            key in fit and not fit[key].to(own.tensors[key]).equal(own.tensors[key]) for fit in fits
        )
    ]
    if lost:
        warn(
            f"init was fitted with other values of {', '.join(lost)}, and brings them only to its "
            "own model. Use init.model, or load it from a file with this one."
        )


def check_starts(potential: Potential, start: Tensor) -> None:
    with forked_random_state():
        ragged = potential.feed.ragged_batch((len(start),)) if potential.feed else None
        batches = ragged or potential.draw_batches((len(start),))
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
