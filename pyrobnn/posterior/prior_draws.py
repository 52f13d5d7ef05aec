"""What a model predicts before it sees data."""

from typing import Any

from pyrobnn.core import checks
from pyrobnn.core.calls import Call, Model, declared_targets
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.posterior.evaluator import Evaluator
from pyrobnn.posterior.plan import Redraw, Training
from pyrobnn.posterior.prediction import Prediction
from pyrobnn.posterior.prior import prior_blocks, prior_draw
from pyrobnn.primitives import sites
from pyrobnn.target.frozen import FrozenModel, ModelState
from pyrobnn.target.runs import run_at
from pyrobnn.target.structure import inspect_model, prepare


@exclusive
def prior_predictive(
    model: Model,
    *inputs: Any,
    num_samples: int = 200,
    site: str | None = None,
    seed: int | None = None,
    **kwargs: Any,
) -> Prediction:
    """Predict with draws from the prior, to see what the model assumes before it has seen data.

    Use it to check a prior before a fit. The predictions should cover the plausible values of the
    target without being vastly wider.

    Args:
        model: A `BNN`, or any Pyro model.
        *inputs: The model's arguments. The targets are not needed.
        num_samples: How many draws to take from the prior. The default is 200.
        site: The name of the sample site or deterministic site to predict. The default is the
            target of a `BNN`. In another model it is the last sample site, if no site is observed.
        seed: A non-negative integer that makes the result repeatable. With None, the default,
            torch's global generator is used.
        **kwargs: The model's keyword arguments.

    Returns:
        The prior predictive distribution of every row, as a `Prediction`.

    Raises:
        ValueError: If a prior is improper and so cannot be sampled, or if `site` is unknown or is
            needed to choose among several targets.

    Examples:
        >>> import torch, pyrobnn
        >>> model = pyrobnn.BNN(torch.nn.Linear(3, 1))
        >>> prediction = pyrobnn.prior_predictive(model, torch.randn(5, 3), num_samples=20)
        >>> prediction.means.shape
        torch.Size([20, 5])
    """
    count = checks.count("num_samples", num_samples)
    call = prepare(model, Call.padded(model, inputs, kwargs))
    with forked_random_state():
        structure = inspect_model(model, call)
        frozen = FrozenModel(model, ModelState.capture(model, structure.param_names))
        found, _ = run_at(frozen, call, {})
    random = [
        n for n, s in found.items() if not (s["is_observed"] or sites.observed_half(n, found))
    ]
    observed = [name for name in structure.observed if name in found]
    # The last site is a target too if it is not observed, as under a `poutine.condition`.
    last = [name for name in random[-1:] if not observed or name == next(reversed(found))]
    targets = declared_targets(model) or tuple([site] if site in random else observed + last)
    with seeded(seed):
        example = prior_draw(frozen, call, targets)
        evaluator, redraw = Evaluator(frozen, example, Training(targets)), Redraw(is_prior=True)
        name = evaluator.plan(call, redraw).choose_site(site)
        blocks = prior_blocks(frozen, call, targets, example, count)
        return evaluator.run(call, blocks, count, [name], redraw=redraw).predictions[name]
