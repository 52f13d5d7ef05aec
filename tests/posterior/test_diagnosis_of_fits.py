import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyrobnn
from pyrobnn import ELBO, SVI, check_spread, guides, kernels
from pyrobnn.diagnostics.losses import LossCourse, loss_findings
from tests.problems import TWO_WEIGHTS, LinearGaussian


def verdict(losses, rows=100):
    course = LossCourse()
    for loss in losses:
        course.add(float(loss), [])
    (finding,) = loss_findings({**course.summary(), "parameters": 10}, rows)
    return finding


@given(st.integers(8, 3000))
def test_the_course_gives_the_means_of_its_last_eighths(steps):
    course = LossCourse()
    for step in range(steps):
        course.add(float(step), [])
    found, end = course.summary(), steps - steps % course.block
    length = end // course.block // 8 * course.block
    assert found["last_loss"] == end - (length + 1) / 2
    assert found["earlier_loss"] == found["last_loss"] - 2 * length
    assert len(course.sums) <= 128


@pytest.mark.parametrize(
    ("trend", "status", "words"),
    [
        (lambda t: 500 * np.exp(-20 * t), "ok", "settled"),
        (lambda t: 100 * (t - 0.3) ** 2, "bad", "risen"),
        (lambda t: 2000 * np.exp(-20 * t) - 60 * t, "note", "still fell"),
        (lambda t: 20_000 * np.exp(-20 * t) - 1000 * t, "bad", "still fell"),
        (lambda t: -60 * t, "bad", "still fell"),
    ],
)
def test_a_trend_is_told_from_noise(trend, status, words):
    noise = 20 * np.random.default_rng(0).normal(size=4000)
    finding = verdict(trend(np.linspace(0, 1, 4000)) + noise)
    assert finding.status == status
    assert words in finding.text


def fitted(problem, steps, optim=None, loss=None):
    model = problem.model()
    guide = guides.AutoMeanField(model)
    svi = SVI(model, guide, optim, loss, compile="graph")
    svi.fit(*problem.data, num_steps=steps, progress=False)
    return svi


def line(rows=60):
    x = torch.randn(rows, 2)
    return LinearGaussian(x, 3 * x[:, 0] + torch.randn(rows))


def test_a_sound_fit_is_ok_and_one_that_gets_worse_is_not(tmp_path):
    problem = line()
    svi = fitted(problem, 1500)
    assert svi.guide.posterior().diagnose(*problem.data).ok
    svi.optim = pyro.optim.Adam({"lr": 2.0})
    svi.fit(*problem.data, num_steps=1000, progress=False)
    svi.guide.posterior().save(tmp_path / "p")
    diagnosis = pyrobnn.load(tmp_path / "p", svi.model).diagnose(*problem.data)
    assert not diagnosis.ok
    assert "risen" in diagnosis["Loss"].text


def test_a_fit_that_is_cut_short_fails_and_a_warm_up_is_no_rise():
    problem = line()
    assert fitted(problem, 60).guide.posterior().diagnose(*problem.data)["Loss"].status == "bad"
    warming = ELBO(kl_weight=pyrobnn.linear_warmup(600, end=20))
    posterior = fitted(problem, 1200, loss=warming).guide.posterior()
    assert posterior.diagnose(*problem.data)["Loss"].status == "ok"


@pytest.mark.parametrize(("steps", "rate"), [(30, 0.02), (1200, 1e-5)])
def test_a_classifier_that_has_hardly_moved_fails_though_its_sets_cover(steps, rate):
    x = torch.randn(100, 8)
    y = x[:, :3].argmax(1)
    model = pyrobnn.BNN(torch.nn.Linear(8, 3), likelihood=pyrobnn.likelihoods.Categorical())
    svi = SVI(model, guides.AutoMeanField(model), pyro.optim.Adam({"lr": rate}), compile="graph")
    svi.fit(x, y, num_steps=steps, progress=False)
    assert svi.guide.posterior().diagnose(x, y)["Loss"].status == "bad"


def test_the_spread_check_finds_the_factor_that_mean_field_loses():
    x = torch.randn(30, 1) + 0.1 * torch.randn(30, 2)
    problem, new = LinearGaussian(x, torch.randn(30)), torch.tensor([[1.0, -1.0]])
    scales = problem.precision.diagonal().rsqrt()
    draws = {"weight": problem.mean + scales * torch.randn(4000, 1, 2)}
    posterior = pyrobnn.Posterior.from_samples(problem.model(), draws)
    runs = [
        check_spread(posterior, *problem.data, at=new, seed=s, progress=False) for s in range(4)
    ]
    for name, rows in ("Spread", x), ("Spread at new inputs", new):
        exact = (rows @ problem.covariance * rows).sum(1) / (rows * scales).square().sum(1)
        # Four standard errors: from seed to seed, the factor has a deviation of 7%.
        mean = sum(found[name].value for found in runs) / len(runs)
        assert mean == pytest.approx(float(exact.sqrt().median()), rel=0.14)
    assert {found["Spread at new inputs"].status for found in runs} == {"bad"}


def test_the_spread_check_passes_an_exact_posterior_and_refuses_bad_input():
    posterior, (x, y) = TWO_WEIGHTS.exact_posterior(), TWO_WEIGHTS.data
    assert check_spread(posterior, x, y, seed=0, progress=False)["Spread"].status == "ok"
    with pytest.raises(ValueError, match="targets"):
        check_spread(posterior, x)
    with pytest.raises(ValueError, match="same model"):
        check_spread(posterior, x, y, kernel=kernels.SGLD(TWO_WEIGHTS.model()))
    with pytest.raises(TypeError, match=r"guide\.posterior\(\)"):
        check_spread(guides.AutoMeanField(posterior.model), x, y)
