"""The options that every fitter takes, and telling them from the model's keyword arguments."""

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
    """The course of one fit, as its callbacks see it and as `SVI.fit` returns it.

    Attributes:
        losses: The loss of every step, averaged over any members. For a sampler it is minus the log
            density at every draw, averaged over the chains, and each draw counts as an epoch.
        epoch_losses: The mean of the losses in each epoch, which is one pass over the rows.
        validation_losses: Minus the log predictive density of a held-out row, after each epoch.
        best_epoch: With `patience`, the epoch whose parameters were kept.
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
