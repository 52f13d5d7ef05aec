import math

import pandas
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyrobnn import BNN, Laplace, PyrobnnWarning, evaluation, likelihoods, priors, selection
from tests.laplace.brute_force import gaussian_evidence
from tests.problems import TWO_WEIGHTS

SETTLE = {"num_steps": 200, "learning_rate": 0.1, "progress": False}


def fitted(scale, y=TWO_WEIGHTS.y, curvature="kfac"):
    model = BNN(nn.Linear(2, 1, bias=False), priors.Normal(scale), likelihoods.Gaussian(1.0))
    return Laplace(model, curvature).fit(TWO_WEIGHTS.x, y, **SETTLE)


def test_models_get_their_exact_probabilities():
    ranking = selection.rank({scale: fitted(scale) for scale in (10.0, 1.0, 0.1)})
    exact = torch.stack([gaussian_evidence(*TWO_WEIGHTS.data, s**-2, 1.0) for s in (1, 0.1, 10)])
    assert (list(ranking), ranking.best) == ([1.0, 0.1, 10.0], 1.0)
    assert list(ranking.probabilities.values()) == pytest.approx(
        exact.softmax(0).tolist(), abs=1e-4
    )
    assert f"{exact[0]:.1f}" in str(ranking)


def test_evidences_that_do_not_compare_are_named():
    first = fitted(1.0)
    with pytest.raises(ValueError, match="different targets"):
        selection.rank({"a": first, "b": fitted(1.0, 2 * TWO_WEIGHTS.y)})
    with pytest.warns(PyrobnnWarning, match="differ in curvature"):
        selection.rank({"a": first, "b": fitted(1.0, curvature="full")})
    with pytest.raises(TypeError, match=r"evaluation\.compare"):
        selection.rank({"a": TWO_WEIGHTS.exact_posterior(2)})


def test_logistic_regression_agrees_with_quadrature():
    """The approximation's own error falls as 1 / rows."""
    x = torch.randn(300, 1)
    y, grid = dist.Bernoulli(logits=x[:, 0]).sample(), torch.linspace(-1, 3, 400)
    joint = dist.Bernoulli(logits=x * grid).log_prob(y[:, None]).sum(0)
    exact = (joint + dist.Normal(0, 1).log_prob(grid)).logsumexp(0) + (grid[1] - grid[0]).log()
    model = BNN(nn.Linear(1, 1, bias=False), priors.Normal(1.0), likelihoods.Bernoulli())
    assert Laplace(model, "full").fit(x, y, **SETTLE).log_evidence == pytest.approx(
        float(exact), abs=0.01
    )


def test_probing_finds_the_features_and_the_probe_that_the_task_needs():
    x = torch.randn(200, 2)
    y = (x.prod(1) > 0).long()
    tables = {
        "raw": pandas.DataFrame(1000 * x.double().numpy() + 5000),
        "noise": torch.randn(200, 2),
    }
    ranking = selection.probe(tables, y.numpy(), [(), (8,)], num_updates=10, **SETTLE)
    assert ranking.best == ("raw", (8,))
    # A probe that finds nothing switches its weights off, and gives every label a half.
    for name in list(ranking)[1:]:
        assert ranking[name] == pytest.approx(-200 * math.log(2), abs=3)
    prediction = ranking.fits[ranking.best].posterior.predict(tables["raw"])
    assert evaluation.accuracy(prediction, y) > 0.95


def test_probing_names_its_misuse():
    with pytest.raises(ValueError, match=r"'a' has shape \(3, 2\); it needs \(4"):
        selection.probe({"a": torch.zeros(3, 2)}, torch.arange(4))
    with pytest.raises(ValueError, match="task="):
        selection.probe({"a": torch.zeros(4, 2)}, torch.arange(4.0))


def test_standardised_targets_and_uncharged_weights_do_not_pass_for_others():
    x, y = torch.randn(30, 2), torch.rand(30)

    def of(target, **options):
        model = BNN(nn.Linear(2, 1), **options)
        return Laplace(model).fit(x, (target - target.mean()) / target.std(), num_steps=0)

    with pytest.raises(ValueError, match="different targets"):
        selection.rank({"y": of(y), "log y": of(y.log())})
    with pytest.warns(PyrobnnWarning, match="learned_parameters"):
        selection.rank({"all": of(y), "some": of(y, only="weight")})


def test_probing_ignores_the_units_of_a_regressions_target():
    x = torch.randn(50)
    y, options = x + 0.3 * torch.randn(50), {"seed": 0, "num_updates": 3, **SETTLE}
    first, second = (selection.probe({"x": x}, t, [()], **options) for t in (y, 7 * y + 100))
    assert dict(first) == pytest.approx(dict(second), abs=1e-2)
