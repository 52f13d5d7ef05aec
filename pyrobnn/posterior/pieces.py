"""Data that a posterior goes through a piece at a time: a `DataLoader`, or arrays of many rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from pyrobnn.core import data
from pyrobnn.core.calls import Call, Model, declared_targets
from pyrobnn.core.memory import require_memory
from pyrobnn.core.randomness import random_integer, seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.distributions.family import FAILURES
from pyrobnn.engine.batching import select
from pyrobnn.errors import warn
from pyrobnn.posterior.evaluator import Request
from pyrobnn.posterior.export import predicted_means
from pyrobnn.target import loaders
from pyrobnn.target.minibatch import Rows

if TYPE_CHECKING:
    from pyrobnn.posterior.posterior import Posterior

# What becomes of a batch's targets: the model gets them, may get them, or they are handed back.
Targets = Literal["observed", "unused", "apart"]

# In numbers, for one piece.
_MOST_RESULTS, _LARGEST_ACTIVATION, _SMALL_ACTIVATION = 2**24, 2**24, 2**18
_FEWEST_TO_CUT, _MOST_TO_TRY, _ROWS_TO_COMPARE = 32, 2048, 8
_LABELS = ("y", "labels", "label")

_Result = TypeVar("_Result")


class Piece(NamedTuple):
    call: Call
    y: Any = None  # the targets, if they are apart


def of(
    posterior: "Posterior",
    given: Sequence[Any],
    kwargs: Mapping[str, Any],
    request: Request,
    draws: int,
    targets: Targets,
) -> Iterator[Piece]:
    """Pieces whose activations fit in memory, as do their results at so many `draws`."""
    leaf = posterior._leaves()[0]
    if loaders.holds_loader(given):
        return _of_loader(leaf, given[0], kwargs, request, draws, targets)
    inputs, y = (given[:-1], given[-1]) if targets == "apart" else (given, None)
    return _of_arrays(leaf, Piece(leaf._call(tuple(inputs), dict(kwargs)), y), request, draws)


def common_seed(seed: int | None) -> int:
    """Every piece must meet the same draws."""
    with exclusive:
        return random_integer(2**56) if seed is None else seed


def mapped(
    function: Callable[[Piece, int | None], _Result], parts: Iterator[Piece], seed: int | None
) -> Iterator[_Result]:
    """`function` of each piece and a seed, which is the user's own if there is only one piece."""
    first = list(islice(parts, 2))
    seed = common_seed(seed) if len(first) > 1 else seed
    return (function(piece, seed) for piece in chain(first, parts))


def count_rows(given: Sequence[Any]) -> int:
    """About how many there are in all, or zero if that is not known."""
    with suppress(TypeError, ValueError, AttributeError):
        return len(given[0].dataset) if loaders.holds_loader(given) else data.count_rows(given, "")
    return 0


def joined_terms(parts: Iterator[dict[str, Tensor]], rows: int) -> dict[str, Tensor]:
    """Log-likelihoods of shape (draws, rows). One that every piece repeats belongs to no row."""
    tables = [first := next(parts)]
    if (second := next(parts, None)) is None:
        return first
    widest = max(first.values(), key=Tensor.numel)
    require_memory(widest[:, 0].nbytes * rows, widest.device, "The log-likelihoods")
    tables += [second, *parts]
    return {
        name: terms
        if terms.shape[1] < widest.shape[1] and all(table[name].equal(terms) for table in tables)
        else torch.cat([table.pop(name) for table in tables], 1)
        for name, terms in list(first.items())
    }


def batches(loader: DataLoader[Any]) -> Iterator[Any]:
    """One pass. A loader that shuffles gives the same order each time, so that passes line up."""
    if loaders.drops_rows(loader):
        warn("With drop_last=True the DataLoader leaves out its last rows.")
    with loaders.trial_pass(loaders.own_generators(loader)):
        first = list(islice(rest := iter(loader), 1))
    if not first:
        raise ValueError(loaders.NO_BATCHES)
    return chain(first, rest)


def is_ordered(loader: DataLoader[Any]) -> bool:
    return loaders.keeps_order(loader) or isinstance(loader.dataset, IterableDataset)


def warn_if_shuffled(given: Sequence[Any]) -> None:
    if loaders.holds_loader(given) and not is_ordered(given[0]):
        warn("The DataLoader shuffles, so the results' rows are in no order that you know.")


def targets_of(loader: DataLoader[Any]) -> Tensor:
    """To score a prediction that was made from the same loader."""
    if not is_ordered(loader):
        raise ValueError(
            "The DataLoader shuffles, so its targets do not line up with a Prediction's rows. Pass "
            "the posterior in its place, or use shuffle=False."
        )
    return joined([data.as_tensor(_apart(batch)[1], "y") for batch in batches(loader)])


def gathered(model: Model, loader: DataLoader[Any]) -> Call:
    """All the rows as arrays, for work that needs them at once."""
    calls = [Call.of_batch(model, batch, {}) for batch in batches(loader)]
    args, kwargs = joined([(call.args, call.kwargs) for call in calls])
    return Call(args, kwargs, calls[0].names)


def joined(parts: list[Any]) -> Any:
    try:
        return data.join(torch.cat, parts)
    except RuntimeError as error:
        raise ValueError(f"{loaders.UNEVEN} ({error})") from None


def _apart(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and (key := next((k for k in _LABELS if k in batch), None)):
        return {name: value for name, value in batch.items() if name != key}, batch[key]
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[:-1], batch[-1]
    raise ValueError(
        "The DataLoader's batches need targets: as the last item of a tuple, or in a dict under "
        f"one of the keys {list(_LABELS)}."
    )


def read(model: Model, batch: Any, targets: Targets) -> Piece:
    if targets != "observed" and declared_targets(model):
        whole = dict(Call.of_batch(model, batch, {}).items())
        y = _apart(whole)[1] if targets == "apart" else None
        return Piece(Call.of(model, (whole["x"],), {}), y)
    inputs, y = _apart(batch) if targets == "apart" else (batch, None)
    return Piece(Call.of_batch(model, inputs, {}), y)


def _of_loader(
    leaf: "Posterior",
    loader: DataLoader[Any],
    kwargs: Mapping[str, Any],
    request: Request,
    draws: int,
    targets: Targets,
) -> Iterator[Piece]:
    """Small batches are joined, since each piece costs a pass over the draws."""
    waiting: list[Any] = []
    most = count = 0
    kind: Any = None

    def prepared(tree: Any) -> Piece:
        args, own, y = tree
        return Piece(leaf._call(args, {**own, **kwargs}), y)

    def flushed() -> Iterator[Piece]:
        whole = joined(waiting) if len(waiting) > 1 else waiting[0]
        for start in range(0, count, most):
            yield prepared(select(whole, slice(start, start + most)))

    for batch in batches(loader):
        call, y = read(leaf.model, batch, targets)
        tree = data.map_arrays(data.as_tensor, (call.args, call.kwargs, y), "the batch")
        flat, rows = Call(tree, {}, ()).flatten(), data.count_rows(tree, "A batch")
        if any(tensor.shape[:1] != (rows,) for tensor in flat.tensors):
            yield from flushed() if waiting else ()
            waiting, count = [], 0
            yield prepared(tree)  # it is more than rows, as a graph is, and stays as it is
            continue
        own = flat.key, [(tensor.shape[1:], tensor.dtype) for tensor in flat.tensors]
        if waiting and (own != kind or count + rows > most):
            yield from flushed()
            waiting, count = [], 0
        if own != kind:
            # Past what repays the drawing, a larger piece only crowds out draws.
            largest = min(max(_SMALL_ACTIVATION, 4 * leaf._source.width), _LARGEST_ACTIVATION)
            fitting = _rows_that_fit(leaf, prepared(tree).call, rows, request, draws, largest)
            kind, most = own, min(max(fitting[0], rows), fitting[1])
        waiting, count = [*waiting, tree], count + rows
    yield from flushed() if waiting else ()


def _of_arrays(leaf: "Posterior", whole: Piece, request: Request, draws: int) -> Iterator[Piece]:
    """They are cut only if they must be, and if a row's prediction is its own."""
    try:
        rows = Rows(whole.call)
        most = tried = min(rows.count, _MOST_TO_TRY)
        if rows.count > _FEWEST_TO_CUT:
            trial = whole.call if tried == rows.count else rows.take(slice(tried := tried // 8))
            most = min(_rows_that_fit(leaf, trial, tried, request, draws, _LARGEST_ACTIVATION))
        y = None if whole.y is None else data.as_tensor(whole.y, "y")
        is_cut = most < rows.count and (y is None or y.shape[:1] == (rows.count,))
        is_cut = is_cut and _has_independent_rows(leaf, rows, request)
    except FAILURES:  # if the fault is not that of cutting, the whole will meet it too
        is_cut = False
    if not is_cut:
        yield whole
        return
    for cut in (slice(start, start + most) for start in range(0, rows.count, most)):
        yield Piece(rows.take(cut), None if y is None else y[cut])


@exclusive
def _rows_that_fit(
    leaf: "Posterior", call: Call, rows: int, request: Request, draws: int, largest: int
) -> tuple[int, int]:
    """How many keep an activation within `largest`, and how many keep the results in bounds."""
    plan = leaf._evaluator.plan(call, request.redraw)
    by_results = _MOST_RESULTS * rows // max(draws * plan.result_size, 1)
    return max(largest * rows // plan.largest_activation, 1), max(by_results, 1)


def _has_independent_rows(leaf: "Posterior", rows: Rows, request: Request) -> bool:
    def means(cut: slice) -> dict[str, Tensor]:
        plan = leaf._evaluator.plan(call := rows.take(cut), request.redraw)
        if plan.fresh or plan.per_row_latents:
            return {}
        with seeded(0):
            blocks = leaf._source.blocks(1)
            return predicted_means(
                leaf._evaluator.run(call, blocks, 1, plan.targets, compile=False)
            )

    few = _ROWS_TO_COMPARE
    with exclusive:
        together, alone = means(slice(2 * few)), means(slice(few, 2 * few))
    return bool(alone) and all(
        alone[n].shape[1:2] == (few,) and torch.allclose(alone[n], v[:, few:], 1e-4, 1e-5)
        for n, v in together.items()
    )
