"""Discrete latent sites, against sums that are written out by hand and against Pyro."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, autoguide, config_enumerate
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.indexing import Vindex

import pyrobnn
from pyrobnn import ELBO, MCMC, SVI, Posterior, guides, kernels
from tests.problems import assert_mean
from tests.programs.helpers import (
    assert_posterior,
    exported,
    fitted_guide,
    nuts,
    pointwise,
    reloaded,
)

pytestmark = pytest.mark.programs

SHARES, SLOPES = torch.tensor([0.3, 0.7]), torch.tensor([-1.0, 1.0])
GRID = torch.linspace(-4, 4, 2001)


def mixture(x, y=None, batch=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(x), subsample_size=batch) as rows:
        z = pyro.sample("z", dist.Categorical(SHARES))
        pyro.deterministic("slope", SLOPES[z], event_dim=0)
        pyro.sample("y", dist.Normal(b + SLOPES[z] * x[rows], 0.5), obs=y if y is None else y[rows])


def by_component(b, x, y):
    return SHARES.log() + dist.Normal(b[:, None, None] + SLOPES * x[:, None], 0.5).log_prob(
        y[:, None]
    )


def on_the_grid(log_likelihood):
    weights = (log_likelihood - GRID.square() / 2).softmax(0)
    mean = weights @ GRID
    return float(mean), float(weights @ (GRID - mean).square())


def mixture_data(rows=30):
    x = torch.randn(rows)
    y = 0.5 + SLOPES[dist.Categorical(SHARES).sample((rows,))] * x + 0.5 * torch.randn(rows)
    return x, y, on_the_grid(by_component(GRID, x, y).logsumexp(-1).sum(1))


def test_every_family_of_method_finds_the_marginal_posterior():
    x, y, (mean, variance) = mixture_data()
    mcmc = nuts(mixture, x, y)
    assert mcmc.route == "native"
    assert list(mcmc.get_samples()) == ["b"]
    assert_posterior(mcmc.get_samples(True)["b"], mean, variance)
    sgld = MCMC(kernels.SGLD(mixture, batch_size=15), 3000, num_chains=2, progress=False).run(x, y)
    assert_mean(sgld.get_samples(True)["b"], mean, chained=True)
    stock = autoguide.AutoNormal(poutine.block(mixture, hide=["z"]))
    ivon = pyrobnn.IVON(mixture, lr=0.02, curvature_rate=0.01, compile="graph")
    ivon.fit(x, y, num_steps=1500, progress=False)
    for posterior in (
        fitted_guide(mixture, x, y).posterior(),
        fitted_guide(mixture, x, y, batch_size=10).posterior(),
        fitted_guide(mixture, x, y, 10).posterior(),
        Posterior.from_guide(mixture, fitted_guide(mixture, x, y, guide=stock)),
        ivon.posterior(),
    ):
        assert posterior.mean["b"] == pytest.approx(mean, abs=0.4 * variance**0.5)
        assert posterior.stddev["b"] == pytest.approx(variance**0.5, rel=0.25)
        assert posterior.predict(x).mean.shape == (30,)
    mode = pyrobnn.Ensemble(mixture, 2).fit(x, y, num_steps=300, learning_rate=0.1, progress=False)
    assert mode.mean["b"] == pytest.approx(mean, abs=0.2 * variance**0.5)


@pytest.mark.parametrize(("batch", "compile"), [(None, False), (None, "graph"), (4, False)])
def test_prediction_and_loo_sum_over_a_discrete_site_of_each_row(batch, compile, tmp_path):
    (x, y, _), b = mixture_data(9), torch.randn(400) / 10
    posterior = reloaded(Posterior.from_samples(mixture, {"b": b}), tmp_path)
    joint = by_component(b, x, y)
    for _ in range(2):
        found = posterior.predict(x, batch=batch, compile=compile)
        torch.testing.assert_close(found.log_prob(y), joint.logsumexp(-1).exp().mean(0).log())
    torch.testing.assert_close(found.epistemic, b.var(correction=0).expand(9))
    torch.testing.assert_close(found.aleatoric, 0.25 + 0.84 * x.square())
    torch.testing.assert_close(found.cdf(found.quantile(0.2)), torch.full((9,), 0.2))
    torch.testing.assert_close(found.rescale(1.0, 2.0).variance, 4 * found.variance)
    responsible = joint.softmax(-1)
    torch.testing.assert_close(posterior.predict(x, y, batch, site="z").probs, responsible.mean(0))
    whole = exported(posterior, x, y, batch)
    torch.testing.assert_close(pointwise(whole), joint.logsumexp(-1))
    z = torch.tensor(whole["posterior"]["z"].values[0])
    gap = (z - responsible[..., 1]).mean(0).abs()
    assert (gap <= 4 * (responsible.prod(-1).mean(0) / 400).sqrt() + 1 / 400).all()
    assert (whole["posterior"]["slope"].values[0] == SLOPES[z].numpy()).all()
    assert_mean(posterior.predict(x, batch=batch, site="slope").means, 0.4)


def test_an_observed_site_informs_the_discrete_site_that_a_target_reads():
    def model(test=None, sick=None):
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("data", 2):
            z = pyro.sample("z", dist.Bernoulli(p))
            pyro.sample("test", dist.Bernoulli(0.1 + 0.8 * z), obs=test)
            pyro.sample("sick", dist.Bernoulli(0.5 * z + 0.25), obs=sick)

    test = torch.tensor([1.0, 0.0])
    posterior = Posterior.from_samples(model, {"p": torch.full((1,), 0.5)}, test, test)
    assert posterior.predict(test).mean.tolist() == pytest.approx([0.7, 0.3])
    ((name, terms),) = posterior.log_likelihood(test, test).items()
    assert name == "test+sick"
    assert terms.exp()[0].tolist() == pytest.approx([0.35, 0.35])


def switch(y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    k = pyro.sample("k", dist.Categorical(torch.ones(3)))
    with pyro.plate("data", 4):
        pyro.sample("y", dist.Normal(b, 0.5 + k), obs=y)


def test_a_discrete_site_that_rows_share_is_drawn_given_the_data(tmp_path):
    y = torch.tensor([0.0, 1.5, -1.0, 0.5])
    terms = dist.Normal(GRID[:, None, None], 0.5 + torch.arange(3)[:, None]).log_prob(y).sum(-1)
    shares = (terms - GRID[:, None].square() / 2).logsumexp(0).softmax(0)
    mcmc = nuts(switch, y, draws=1000)
    draws = mcmc.get_samples(True)
    assert_posterior(draws["b"], *on_the_grid(terms.logsumexp(1)))
    assert_mean((draws["k"][..., None] == torch.arange(3)).float(), shares, chained=True)
    found = reloaded(mcmc.posterior(), tmp_path).predict().aleatoric
    torch.testing.assert_close(found, (0.5 + draws["k"]).square().mean().expand(4))
    assert MCMC(kernels.NUTS(switch), 2, init=mcmc.posterior(), progress=False).run(y).get_samples()
    guide = fitted_guide(switch, y)
    drawn = guide.posterior(y).sample(1000)["k"]
    assert_mean((drawn[:, None] == torch.arange(3)).float(), shares, slack=0.03)
    with pytest.raises(ValueError, match="pass the training data"):
        guide.posterior().predict()


def hidden_markov(y):
    move = pyro.sample("move", dist.Dirichlet(torch.ones(2)).expand([2]).to_event(1))
    with pyro.plate("sequence", len(y)):
        z = 0
        for t in pyro.markov(range(y.shape[1])):
            z = pyro.sample(f"z_{t}", dist.Categorical(move[z]))
            pyro.sample(f"y_{t}", dist.Normal(SLOPES[z], 1.0), obs=y[:, t])


def nested(y):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    k = pyro.sample("k", dist.Bernoulli(logits=b))
    with pyro.plate("group", len(y), dim=-2):
        g = pyro.sample("g", dist.Categorical(Vindex(torch.eye(2) + 0.5)[k.long()]))
        u = pyro.sample("u", dist.Normal(SLOPES[g], 1.0))
        with pyro.plate("member", y.shape[1], dim=-1), poutine.mask(mask=y > -1):
            z = pyro.sample("z", dist.OneHotCategorical(SHARES))
            pyro.sample("y", dist.Normal(u + z @ SLOPES + b * k, 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "length"), [(hidden_markov, 3), (hidden_markov, 30), (nested, 3)]
)
def test_the_loss_and_the_potential_equal_pyros(model, length):
    y, guide = torch.randn(4, length), guides.AutoMeanField(model)
    guide(y)
    marked, losses = config_enumerate(model), []
    for elbo in (ELBO(), TraceEnum_ELBO(max_plate_nesting=2)):
        point = poutine.condition(marked, guide.median())
        losses.append(elbo.loss(point, lambda y: None, y))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    ours = kernels.NUTS(model).potential_on((y,), {})
    free = torch.randn(2, ours.layout.size)
    theirs = initialize_model(model, (y,))[1]
    # Pyro's sampler gives a masked site of two values the mass 2.
    extra = (y <= -1).sum() * torch.tensor(2.0).log() * (model is nested)
    expected = torch.stack([theirs(ours.layout.split(position)) + extra for position in free])
    torch.testing.assert_close(ours.value(free), expected)
    runs = []
    for compile in ("graph", False):
        torch.manual_seed(1)
        svi = SVI(model, guides.AutoMeanField(model), compile=compile)
        runs.append([svi.step(y) for _ in range(3)])
    assert runs[0] == pytest.approx(runs[1], rel=1e-5)


def test_a_sequence_is_one_row_of_a_hidden_markov_model():
    y, move = torch.randn(4, 3), dist.Dirichlet(torch.ones(2)).sample((5, 2))
    paths = []
    for path in itertools.product(range(2), repeat=3):
        prior = move[:, (0, *path[:-1]), path].log().sum(1)
        paths.append(prior[:, None] + dist.Normal(SLOPES[list(path)], 1.0).log_prob(y).sum(1))
    found = exported(Posterior.from_samples(hidden_markov, {"move": move}, y), y)
    torch.testing.assert_close(pointwise(found), torch.stack(paths).logsumexp(0))


def test_pyros_enumerating_loss_runs_in_our_svi():
    x, y, _ = mixture_data(2)  # as many rows as components
    model, runs = config_enumerate(mixture), []
    for kind in (SVI, pyro.infer.SVI):
        torch.manual_seed(0)
        svi = kind(
            model,
            guides.AutoMeanField(model),
            pyro.optim.Adam({}),
            TraceEnum_ELBO(max_plate_nesting=1),
        )
        runs.append([svi.step(x, y) for _ in range(3)])
    assert runs[0] == pytest.approx(runs[1])


@pytest.mark.parametrize(
    ("use", "plated"),
    [
        (lambda z: SLOPES[z].flip(0), True),
        (lambda z: z.float().mean(), True),
        (lambda z: 1.0 if z.sum() > 2 else 0.0, True),
        (lambda z: SLOPES[z], False),
    ],
)
def test_a_program_that_does_not_broadcast_is_refused(use, plated):
    def model(y):
        b = pyro.sample("b", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 6) if plated else poutine.scale(scale=1.0):
            z = pyro.sample("z", dist.Categorical(SHARES.expand(6, 2)))
            pyro.sample("y", dist.Normal(b + use(z), 1.0), obs=y)

    y = torch.randn(6)
    for run in (
        lambda: nuts(model, y),
        lambda: SVI(model, guides.AutoMeanField(model)).step(y),
    ):
        with pytest.raises(ValueError, match=r"\['z'\] cannot be summed out"):
            run()


def test_what_cannot_be_summed_is_named():
    def shared(y):
        b, k = pyro.sample("b", dist.Normal(0.0, 1.0)), pyro.sample("k", dist.Bernoulli(0.5))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(b + k, 1.0), obs=y)

    def counts(y):
        pyro.sample("y", dist.Normal(pyro.sample("n", dist.Poisson(3.0)), 1.0), obs=y)

    x, y, _ = mixture_data()
    with pytest.raises(ValueError, match="'k' is shared by the rows"):
        SVI(shared, guides.AutoMeanField(shared)).fit(y, batch_size=5)
    with pytest.raises(ValueError, match="'k' is shared by the rows"):
        MCMC(kernels.SGLD(shared, batch_size=5), 5).run(y)
    with pytest.raises(ValueError, match=r"leaves \['z'\] to be summed out"):
        SVI(mixture, guides.AutoMeanField(mixture), loss=pyro.infer.Trace_ELBO()).step(x, y)
    with pytest.raises(ValueError, match="'n' is discrete"):
        nuts(counts, y[0])
    with pytest.raises(ValueError, match="pass the observations"):
        nuts(mixture, x)
    with pytest.raises(ValueError, match=r"a sum over \['z'\]"):
        pyrobnn.Laplace(mixture).fit(x, y)
