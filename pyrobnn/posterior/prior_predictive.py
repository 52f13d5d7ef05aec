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
    """What the model predicts before it sees data, at `site` or else at its last sample site."""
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
