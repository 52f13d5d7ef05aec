"""Probabilistic backpropagation against exact answers, and against the paper's updates in NumPy."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch import nn

import pyrobnn
from pyrobnn import BNN, PBP, likelihoods, models, pbp, priors
from tests.problems import ONE_WEIGHT, assert_mean, mlp, regression_data

QUIET = {"progress": False}


def beliefs(fitter):
    return fitter._driver().method.state


def test_one_update_has_the_known_values():
    noise = likelihoods.Gaussian(precision=dist.Gamma(6.0, 6.0))
    fitter = PBP(BNN(nn.Linear(1, 1, bias=False), priors.Normal(1.0), noise))
    draws = fitter.fit(torch.ones(1, 1), torch.ones(1), epochs=1, **QUIET).sample(40_000)
    expected = [5 / 11, 6 / 11, 6.312838761, 6.157418661]
    assert [float(part) for part in beliefs(fitter)[:4]] == pytest.approx(expected, abs=1e-9)
    assert_mean((draws["weight"].flatten() - 5 / 11) ** 2, 6 / 11)
    assert_mean(1 / draws["likelihood.precision"], 6.157418661 / 5.312838761)


@pytest.mark.parametrize("epochs", [1, 3])
def test_one_weight_gets_the_exact_posterior_of_the_rows_counted_once_in_each_pass(epochs):
    fitter = PBP(ONE_WEIGHT.model())
    fitter.fit(*ONE_WEIGHT.data, epochs=epochs, **QUIET)
    precision = 1 + 14 * epochs
    assert float(beliefs(fitter).mean) == pytest.approx(11 * epochs / precision)
    assert float(beliefs(fitter).variance) == pytest.approx(1 / precision)
    assert fitter.history.losses[0] == pytest.approx(4.5775, abs=1e-4)  # minus the log evidence


@given(st.floats(-6, 6), st.floats(0.05, 3))
def test_a_relus_moments_are_those_of_quadrature(mean, deviation):
    density, end = stats.norm(mean, deviation).pdf, max(mean, 0) + 12 * deviation
    first, second = (
        integrate.quad(lambda z, k=k: z**k * density(z), 0, end, points=[max(mean, 0)])[0]
        for k in (1, 2)
    )
    found = pbp.relu_moments(*torch.tensor([mean, deviation**2], dtype=torch.float64))
    assert [*map(float, found)] == pytest.approx([first, second - first**2], abs=1e-7)


def papers_pass(m, v, noise, prior, factors, rows):
    """One pass of a 2-3-1 network, with the paper's formulas and finite differences."""

    def outputs(m, v, x):
        h, u = x, 0 * x
        for first, last, (w, b) in ((0, 9, (3, 2)), (9, 13, (1, 3))):
            mean, variance = (
                np.c_[t[first : last - w].reshape(w, b), t[last - w : last]] for t in (m, v)
            )
            h, u, n = np.append(h, 1), np.append(u, 0), b + 1
            h, u = mean @ h / n**0.5, (variance @ u + mean**2 @ u + variance @ h**2) / n
            if not first:
                t = h / u**0.5
                g, p = stats.norm.pdf(t) / stats.norm.cdf(t), stats.norm.cdf(t)
                e = h + u**0.5 * g
                h, u = p * e, p * (1 - p) * e**2 + p * u * (1 - g * (g + t))
        return h[0], u[0]

    def gamma(a, b, gap, spread):
        z0, z1, z2 = (stats.norm.pdf(gap, 0, (spread + b / (a - 1 + k)) ** 0.5) for k in range(3))
        return 1 / (z0 * z2 / z1**2 * (a + 1) / a - 1), 1 / (
            z2 / z1 * (a + 1) / b - z1 / z0 * a / b
        )

    for x, y in rows:

        def log_z(m, v, x=x, y=y, noise=noise):
            mean, variance = outputs(m, v, x)
            return stats.norm.logpdf(y, mean, (variance + noise[1] / (noise[0] - 1)) ** 0.5)

        steps = 1e-5 * np.eye(13)
        dm = np.array([log_z(m + e, v) - log_z(m - e, v) for e in steps]) / 2e-5
        dv = np.array([log_z(m, v + e) - log_z(m, v - e) for e in steps]) / 2e-5
        mean, variance = outputs(m, v, x)
        m, v, noise = m + v * dm, v - v**2 * (dm**2 - 2 * dv), gamma(*noise, y - mean, variance)
    for i, factor in enumerate(factors):
        vc = 1 / (1 / v[i] - factor[1])
        mc, ac, bc = vc * (m[i] / v[i] - factor[0]), prior[0] - factor[2], prior[1] - factor[3]
        if 0 < vc < 1e6:
            total = vc + bc / (ac - 1)
            dm, dv = -mc / total, (mc**2 / total - 1) / total / 2
            m[i], v[i] = mc + vc * dm, vc - vc**2 * (dm**2 - 2 * dv)
            prior = gamma(ac, bc, mc, vc)
            factor[:] = m[i] / v[i] - mc / vc, 1 / v[i] - 1 / vc, prior[0] - ac, prior[1] - bc
    return m, v, noise, prior


def test_two_passes_at_the_defaults_follow_the_papers_updates(monkeypatch):
    x, y = regression_data(6, 2)
    monkeypatch.setattr(torch, "randperm", lambda count, **_: torch.arange(count))
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.arange(13.0).sin().to(like))
    fitter = PBP(BNN(models.MLP(2, 3, 1)))
    posterior = fitter.fit(x, y, epochs=2, **QUIET)
    widths = np.array([3.0] * 9 + [4.0] * 4)
    found = torch.arange(13.0).sin().numpy() / widths**0.5, np.full(13, 1.2), (6, 6), (6, 6)
    factors, rows = (
        np.tile([0, 5 / 6, 0, 0], (13, 1)),
        [*zip(x.double().numpy(), y.tolist(), strict=True)],
    )
    for _ in range(2):
        found = papers_pass(*found, factors, rows)
    m, v, noise, _ = found
    np.testing.assert_allclose(torch.cat(beliefs(fitter)[:4]), [*m, *v, *noise], rtol=1e-5)
    draws = posterior.sample(20_000)
    assert_mean(draws["2.weight"][:, 0], m[9:12] / 2)
    assert_mean((draws["0.bias"] - torch.tensor(m[6:9]) / 3**0.5) ** 2, v[6:9] / 3)
    assert_mean(draws["likelihood.scale"] ** 2, noise[1] / (noise[0] - 1))


def test_at_its_defaults_it_fits_two_curves_and_their_noises_and_saves(tmp_path):
    x, noise = 2 * torch.rand(500, 1) - 1, torch.tensor([0.2, 0.5])
    curves = torch.cat([(3 * x).sin(), 2 * x.abs() - 1], 1)
    y, model = curves + noise * torch.randn(500, 2), BNN(models.MLP(1, 30, 2))
    PBP(model).fit(x[:250].numpy(), y[:250].double().numpy(), **QUIET).save(tmp_path / "f")
    prediction = pyrobnn.load(tmp_path / "f", model).predict(x[250:])
    assert ((prediction.mean - curves[250:]).square().mean(0).sqrt() < noise / 2).all()
    lower, upper = prediction.interval(0.9)
    covered = ((lower < y[250:]) & (y[250:] < upper)).float().mean(0)
    assert (covered - 0.9).abs().max() < 4 * math.sqrt(0.09 / 250)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: BNN(mlp(3, 2, 1)), "got Tanh"),
        (
            lambda: BNN(nn.Linear(3, 2), likelihood=likelihoods.Categorical()),
            "likelihoods.Gaussian",
        ),
        (lambda: BNN(nn.Linear(3, 1), priors.StudentT()), "Gaussian prior"),
        (lambda: BNN(nn.Linear(3, 1), priors.Hierarchical()), "Gaussian prior"),
        (
            lambda: BNN(nn.Linear(3, 1, False), priors.Hierarchical(), likelihoods.Gaussian(1.0)),
            "Gaussian prior",
        ),
        (lambda: BNN(nn.Linear(3, 1), only="bias"), "only="),
        (
            lambda: BNN(nn.Sequential(nn.Linear(3, 3), *[nn.Linear(3, 3)] * 2, nn.Linear(3, 1))),
            "tied",
        ),
        (lambda: BNN(nn.Linear(3, 1), None, likelihoods.Gaussian(dist.HalfNormal(2.0))), "Gamma"),
        (lambda: BNN(nn.utils.spectral_norm(nn.Linear(3, 1))), "hooks"),
        (lambda: BNN(nn.Linear(3, 1), ignore=-1), "ignored"),
    ],
)
def test_a_model_that_it_cannot_propagate_through_is_refused(build, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        PBP(build()).fit(*regression_data(), **QUIET)
