"""Temperature sweeps, and what the diagnosis reads from a sampler's statistics."""

import pyro.distributions as dist
import pytest
import torch

from pyrobnn import MCMC, PyrobnnWarning, temperature_sweep
from pyrobnn.kernels import GGMC, HMC, MALA, MCLMC, NUTS, SGHMC, SGLD
from tests.kernels.exact import COVARIANCE, MEAN, X, Y, model, run, weights
from tests.problems import assert_mean, assert_moments


def test_a_sweep_scores_the_tempered_posteriors_and_plots_them(tmp_path):
    mcmc = MCMC(
        MALA(model), 100, 100, num_chains=16, thinning=3, checkpoint=tmp_path, progress=False
    )
    x, y = 3 * X[:20].flip(1), Y[:20]
    sweep = temperature_sweep(mcmc, (X, Y), (x.numpy(), y.numpy()), [4, 0.1])
    assert (sweep.temperatures, mcmc.kernel.temperature) == ([0.1, 4], 1)
    exact_scores = []
    for index, temperature in enumerate(sweep.temperatures):
        draws = sweep.posteriors[index].sample(1600)
        found = torch.cat([draws["w"], draws["s"].log()[:, None]], 1).unflatten(0, (16, 100))
        assert_moments(found, MEAN, temperature * COVARIANCE, chained=True)
        variance = 1 + temperature * (x.double() @ COVARIANCE * x).sum(1)
        terms = dist.Normal(x.double() @ MEAN, variance.sqrt()).log_prob(y)
        # To first order, the score's error is that of this mean over draws.
        ratios = (dist.Normal(found @ x.T, 1.0).log_prob(y) - terms).exp().mean(-1)
        score = sweep.scores["log_likelihood"][index]
        assert_mean(ratios - ratios.mean() + score, terms.mean(), chained=True)
        exact_scores.append(terms.mean())
    assert sweep.best == sweep.temperatures[exact_scores.index(max(exact_scores))]
    assert sweep.plot(label="MALA").lines[0].get_ydata().tolist() == sweep.scores["log_likelihood"]
    assert len(repr(sweep).splitlines()) == 3
    assert {path.name for path in tmp_path.iterdir()} == {"temperature-0.1", "temperature-4.0"}


@pytest.mark.parametrize(
    "kernel",
    [
        NUTS(model, temperature=0.3, max_tree_depth=3),
        HMC(model, num_steps=3, temperature=0.3),
        GGMC(model, temperature=0.3, num_steps=2, momentum=0.5),
        SGHMC(model, 0.02, temperature=0.3, thinning=5),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_a_sound_chain_has_both_temperatures_right_in_arviz_and_in_the_diagnosis(kernel):
    posterior = run(kernel, X, Y, warmup=60, thinning=1, chains=8).posterior()
    stats = posterior.to_arviz(X, Y, num_prior_samples=0)["sample_stats"]
    names = [name for name in stats if "temperature" in name]
    assert {"kinetic_temperature", "configurational_temperature.s"} <= set(names)
    for name in names:
        assert_mean(torch.tensor(stats[name].values), 0.3, chained=True)
    diagnosis = posterior.diagnose(X, Y)
    assert diagnosis["Kinetic temperature"].status == "ok"
    assert diagnosis["Configurational temperature"].status == "ok"


def diagnosis_of(kernel, **options):
    return run(kernel, X, Y, chains=8, **options).posterior().diagnose(X, Y)


def test_a_step_that_is_too_long_shows_in_the_positions_though_not_in_the_momenta():
    diagnosis = diagnosis_of(GGMC(model, 0.36, momentum=0.5, metropolis=False), draws=300)
    assert diagnosis["Kinetic temperature"].status == "ok"
    assert diagnosis["Configurational temperature"].status == "bad"
    assert "too hot" in diagnosis["Configurational temperature"].text
    assert diagnosis["Bias"].status == "note"


def test_other_faults_of_a_sampler_are_reported():
    noisy = diagnosis_of(SGHMC(model, 0.05, 2, 0.05))
    assert noisy["Kinetic temperature"].status == "bad"
    with pytest.warns(PyrobnnWarning, match="never moved"):
        stuck = diagnosis_of(MALA(model, 50.0), draws=20, warmup=0)
    assert stuck["Acceptance"].status == "bad"
    rough = diagnosis_of(MCLMC(model, 1.2), draws=20, warmup=0)
    assert rough["Energy error"].status == "bad"
    faint = diagnosis_of(SGLD(model, 1e-6, 2, 1e-4), draws=20, warmup=0, init="map")
    assert faint["Configurational temperature"].status == "note"


def test_a_sweep_warns_of_a_run_that_misses_its_temperature():
    mcmc = MCMC(SGHMC(model, 0.05, 2), 100, num_chains=4, progress=False)
    with pytest.warns(PyrobnnWarning, match="At temperature 0.05, .*too hot"):
        sweep = temperature_sweep(mcmc, (X, Y), (X, Y), [0.05])
    assert sweep.scores["ess"][0] < 400 < 400 * sweep.scores["kinetic_temperature"][0] / 0.05


def test_a_kernel_can_find_the_mode_first():
    mcmc = run(SGLD(model, 1e-12, init="map"), X, Y, draws=1, warmup=0, chains=1)
    torch.testing.assert_close(weights(mcmc)[0, 0], MEAN.float(), atol=1e-3, rtol=0)
