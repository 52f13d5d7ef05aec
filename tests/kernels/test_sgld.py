import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.datasets import load_iris

import pyrobnn
from pyrobnn import MCMC, NonFiniteError
from pyrobnn.kernels import SGLD
from tests.problems import ONE_WEIGHT, TWO_WEIGHTS, assert_mean, assert_moments

X, Y = ONE_WEIGHT.data


def run(kernel, *data, draws=300, thinning=5, warmup=300, chains=32, **kwargs):
    mcmc = MCMC(kernel, draws, warmup, num_chains=chains, thinning=thinning, progress=False)
    return mcmc.run(*data, **kwargs)


def stationary_variance(h, temperature=1.0, batch_size=None):
    """Of one weight, where a batch has a random curvature as well as a random gradient."""
    curvatures, slopes = 3 * X[:, 0] ** 2 + 1, 3 * X[:, 0] * (X[:, 0] * 11 / 15 - Y) + 11 / 15
    share = 1 / batch_size if batch_size else 0
    spread, noise = (share * float(v.var(correction=0)) for v in (curvatures, slopes))
    return (2 * h * temperature + h**2 * noise) / (1 - (1 - 15 * h) ** 2 - h**2 * spread)


def test_the_formula_gives_the_known_values():
    assert stationary_variance(0.05) == pytest.approx(0.10667, abs=1e-5)
    assert stationary_variance(1e-6) == pytest.approx(1 / 15, abs=1e-5)


@pytest.mark.parametrize(
    ("h", "temperature", "batch_size"),
    [(0.05, 1.0, None), (0.005, 1.0, None), (0.05, 0.25, None), (0.02, 1.0, 1), (0.02, 0.1, 2)],
)
def test_the_stationary_variance_is_that_of_drift_h_and_noise_2ht(h, temperature, batch_size):
    draws = run(SGLD(ONE_WEIGHT.model(), h, batch_size, temperature), X, Y).get_samples(True)
    variance = stationary_variance(h, temperature, batch_size)
    assert_moments(draws["weight"][:, :, 0], [11 / 15], [[variance]], chained=True)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_the_tuned_step_is_within_its_promised_bias(batch_size):
    mcmc = run(SGLD(TWO_WEIGHTS.model(), batch_size=batch_size), *TWO_WEIGHTS.data, thinning=10)
    draws = mcmc.get_samples(True)["weight"][:, :, 0]
    assert_mean(draws, TWO_WEIGHTS.mean, chained=True)
    assert_mean((draws - TWO_WEIGHTS.mean) ** 2 / (3 / 8), 1.025, chained=True, slack=0.025)
    if batch_size is None:  # the largest curvature is 4
        plain = SGLD(TWO_WEIGHTS.model(), preconditioner=None, bias=0.05)
        mcmc = run(plain, *TWO_WEIGHTS.data, draws=1)
        assert mcmc.sample_stats()["step_size"].numpy() == pytest.approx(0.1 / 4, rel=0.02)


def test_a_positive_site_keeps_its_jacobian():
    def model():
        pyro.sample("s", dist.Exponential(1.0))

    # Averaging the update shows that E[s] = 1 at any step size.
    assert_mean(run(SGLD(model, 0.05)).get_samples(True)["s"], 1.0, chained=True)


def test_batches_are_fresh_for_each_step_and_chain_and_only_named_arguments_are_cut():
    seen = []

    def model(x, table, y):
        seen.append((x.flatten().tolist(), len(table)))
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)

    x, kernel = torch.arange(50.0), SGLD(model, 1e-6, 4, batch_args=["x", 2], data_plate="rows")
    MCMC(kernel, 3, 0, num_chains=2, compile=False, progress=False).run(x, x, x)
    assert len({tuple(rows) for rows, _ in seen[-6:]}) == 6
    assert {(len(rows), size) for rows, size in seen[-6:]} == {(4, 50)}


def test_the_scale_of_a_batch_is_set_not_multiplied():
    draws = [
        run(
            SGLD(ONE_WEIGHT.model(num_data=size), 0.01, 2), X, Y, draws=3, warmup=0, chains=1
        ).get_samples()
        for size in (None, 3)
        if torch.manual_seed(0)
    ]
    torch.testing.assert_close(*draws)
    with pytest.warns(pyrobnn.PyrobnnWarning, match="declares 30 rows"):
        run(SGLD(ONE_WEIGHT.model(num_data=30), 0.01, 2), X, Y, draws=1, warmup=0, chains=1)


def test_a_model_may_draw_its_own_batches():
    def model():
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 3, subsample_size=1) as rows:
            pyro.sample("y", dist.Normal(w * X[rows, 0], 1.0), obs=Y[rows])

    draws = run(SGLD(model, 0.02), chains=4, draws=600).get_samples(True)["w"][..., None]
    assert_moments(draws, [11 / 15], [[stationary_variance(0.02, 1.0, 1)]], chained=True)


def test_a_schedule_gives_each_step_its_size():
    kernel = SGLD(ONE_WEIGHT.model(), lambda step: 0.01 / (1 + step), temperature=1e-20)
    mcmc = MCMC(kernel, 150, 2, thinning=2, init={"weight": [[0.0]]}, progress=False).run(X, Y)
    w, path = 0.0, []
    for step in range(302):
        w -= 0.01 / (1 + step) * (15 * w - 11)
        path.append(w)
    assert mcmc.get_samples()["weight"].flatten().tolist() == pytest.approx(path[3::2], rel=1e-4)


def test_a_diverged_chain_names_step_and_site_and_keeps_its_draws():
    kernel = SGLD(ONE_WEIGHT.model(), lambda step: 0.01 if step < 20 else 1e3)
    mcmc = MCMC(kernel, 100, 0, num_chains=2, progress=False)
    with pytest.raises(NonFiniteError, match=r"diverged at step 2\d.*site '(weight|y)'") as caught:
        mcmc.run(X, Y)
    draws = mcmc.get_samples(group_by_chain=True)["weight"]
    assert draws.shape[1] == caught.value.step - 1
    assert draws.isfinite().all()
    assert mcmc.last_state["weight"].equal(draws[:, -1])
    with pytest.raises(NonFiniteError, match=r"step 2\d"):
        pyro.infer.MCMC(kernel, 100, 0, disable_progbar=True).run(X, Y)


def test_unsound_batches_are_refused():
    def local(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    with pytest.raises(ValueError, match="'z' has one value per row"):
        run(SGLD(local, 0.01, 2), Y)
    with pytest.raises(ValueError, match="batch_args names 'z'"):
        run(SGLD(ONE_WEIGHT.model(), 0.01, 2, batch_args=["z"]), X, Y)
    with pytest.raises(ValueError, match="minibatched"):
        run(SGLD(ONE_WEIGHT.model(num_data=30), 0.01), X, Y)


@pytest.mark.slow
def test_sghmc_survives_a_deep_relu_network_on_separable_rows():
    x, y = load_iris(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0)
    model = pyrobnn.BNN(
        pyrobnn.models.MLP(4, [32] * 4, 3), likelihood=pyrobnn.likelihoods.Categorical()
    )
    options = {"num_chains": 4, "thinning": 10, "compile": "graph", "progress": False, "seed": 0}
    mcmc = pyrobnn.MCMC(pyrobnn.kernels.SGHMC(model), 50, 1000, **options).run(x, y)
    assert pyrobnn.evaluation.accuracy(mcmc.posterior().predict(x), y) > 0.95
    assert mcmc.sample_stats()["kinetic_temperature"].mean() == pytest.approx(1, abs=0.1)


def test_a_bias_that_ggmc_would_ignore_gets_a_warning():
    with pytest.warns(pyrobnn.PyrobnnWarning, match="needs metropolis=False"):
        pyrobnn.kernels.GGMC(pyrobnn.BNN(torch.nn.Linear(1, 1)), bias=0.1)
