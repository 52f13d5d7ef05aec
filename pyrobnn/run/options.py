"""The options that every fitter takes, and the history that a fit records."""

import difflib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from pyrobnn.core import checks
from pyrobnn.core.calls import ABSENT, Model, keyword_parameters
from pyrobnn.engine.program import CompileMode, check_mode

PathLike = str | os.PathLike[str]

_SYNONYMS = {
    "lr": ("learning_rate", "optim"),
    "learning_rate": ("lr", "optim"),
    "random_state": ("seed",),
    "verbose": ("progress",),
}


@dataclass
class History:
    """The losses of one fit, for plotting them and for deciding when to stop.

    Callbacks receive it after each epoch, which is one pass over the training rows. Without
    minibatches, every step is an epoch. `SVI.fit` returns it, and `Ensemble`, `SWAG`, `Laplace`
    and `PBP` keep it as their `history`.

    For a sampler, each draw counts as a step and as an epoch. Its loss is the negative log density
    of the draw, averaged over the chains.

    Attributes:
        losses: The loss at every step. For an ensemble, it is the mean over the members.
        epoch_losses: The mean of the losses in each epoch.
        validation_losses: After each epoch, the negative log predictive density of the validation
            data, averaged over its rows. It is empty unless `fit` was given `validation`.
        best_epoch: The index, from 0, of the epoch whose parameters were kept. It is None unless
            `fit` was given `patience`.
        stopped_early: Whether a callback or `patience` ended the run.
    """

    losses: list[float] = field(default_factory=list, repr=False)
    epoch_losses: list[float] = field(default_factory=list, repr=False)
    validation_losses: list[float] = field(default_factory=list, repr=False)
    best_epoch: int | None = None
    stopped_early: bool = False


Callback = Callable[[History], bool | None]


@dataclass
class Options:
    seed: int | None = None
    progress: bool = True
    callbacks: Iterable[Callback] = ()
    validation: Sequence[Any] | None = None
    patience: int | None = None
    checkpoint: PathLike | None = None
    checkpoint_seconds: float = 30.0
    compile: CompileMode = "auto"

    def __post_init__(self) -> None:
        given: Any = self.callbacks or ()
        self.callbacks = [given] if callable(given) else list(given)
        if not all(map(callable, self.callbacks)):
            raise TypeError(f"callbacks must be functions of a History; got {given!r}.")
        if isinstance(self.validation, DataLoader):
            self.validation = (self.validation,)
        if not isinstance(self.validation, tuple | list | None):
            raise TypeError(
                "validation must be a tuple of the model's arguments, such as (x, y), or a "
                "DataLoader."
            )
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(
                f"checkpoint must be the path of a folder or a file; got {self.checkpoint!r}."
            )
        if self.patience is not None:
            checks.count("patience", self.patience)
        checks.positive("checkpoint_seconds", self.checkpoint_seconds, or_zero=True)
        check_mode(self.compile)


def separated(
    fitter: object, model: Model, kwargs: Mapping[str, Any], **options: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `options` that were given, and the keyword arguments of the model.

    An option whose name is also that of an argument of the model goes to the model.
    """
    names, takes_any = keyword_parameters(model)
    if unknown := [name for name in kwargs if name not in names and not takes_any]:
        raise TypeError(unknown_keyword(fitter, unknown[0], names))
    given = {name: value for name, value in options.items() if value is not ABSENT}
    theirs = {name: given.pop(name) for name in names if name in given}
    return given, {**kwargs, **theirs}


def unknown_keyword(fitter: object, name: str, of_model: Sequence[str]) -> str:
    def names_in(method: str) -> list[str]:
        functions = (vars(kind).get(method) for kind in type(fitter).__mro__[:-1])
        found = (inspect.signature(f).parameters.values() for f in functions if f)
        return [p.name for own in found for p in [*own][1:] if p.default is not p.empty]

    kind, known = type(fitter).__name__, [*dict.fromkeys([*names_in("fit"), *of_model])]
    problem = f"Neither {kind}.fit nor the model takes the keyword argument {name!r}."
    candidates = [*known, *names_in("__init__")]
    alike = (other for other in (name, *_SYNONYMS.get(name, ())) if other in candidates)
    nearest = next(alike, None) or next(iter(difflib.get_close_matches(name, candidates)), None)
    if nearest is None:
        return f"{problem} They take {', '.join(known)}."
    place = "" if nearest in known else f", which goes to {kind}(...)"
    return f"{problem} Did you mean {nearest!r}{place}?"
