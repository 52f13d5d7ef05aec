"""Targets as torch's losses take them, and networks as people train them."""

import math
from pathlib import Path

import pyro
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import pyrobnn
from pyrobnn import BNN, SVI, Posterior, PyrobnnWarning, guides, kernels, likelihoods, priors
from pyrobnn.natural_gradient import diagonal
from tests.layers.catalogue import Using
from tests.problems import sites_of
from tests.programs.helpers import assert_near, exported, fitted_guide, pointwise, reloaded

WEIGHTS = torch.tensor([0.5, 1.0, 3.0])


def at_own_weights(model, **latents):
    values = {name: p.detach() for name, p in model.net.module.named_parameters()}
    return values | {f"likelihood.{name}": value for name, value in latents.items()}


def log_likelihood(model, *args, **latents):
    """As Pyro's own losses compute it."""
    site = sites_of(model, *args, **at_own_weights(model, **latents))["y"]
    return site["fn"].log_prob(site["value"])


def point(model, **latents):
    draws = {name: value[None] for name, value in at_own_weights(model, **latents).items()}
    return Posterior.from_samples(model, draws)


class Transposed(nn.Linear):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)


CLASSIFIERS = {
    "rows": lambda: (nn.Linear(2, 3), torch.randn(6, 2)),
    "images": lambda: (nn.Conv2d(2, 3, 1), torch.randn(6, 2, 4, 5)),
    "sequences": lambda: (nn.Conv1d(2, 3, 1), torch.randn(6, 2, 4)),
    "transposed": lambda: (Transposed(2, 3), torch.randn(6, 4, 2)),
    "upsampled": lambda: (
        nn.Sequential(nn.Conv2d(2, 12, 1), nn.PixelShuffle(2)),
        torch.randn(6, 2, 1, 2),
    ),
}


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_likelihood_is_torchs_cross_entropy(name, is_soft, tmp_path):
    (net, x), row_weights = CLASSIFIERS[name](), torch.tensor([1.0, 0.0, 2.0, 0.5, 1.0, 3.0])
    logits = net(x).detach()
    y = torch.randn_like(logits).softmax(1) if is_soft else torch.randint(3, logits[:, 0].shape)
    if not is_soft:
        y[torch.rand(y.shape) < 0.3], y[-1] = -100, -100

    def build():
        return BNN(
            net, priors.Normal(1.0), likelihoods.Categorical(), ignore=-100, class_weights=WEIGHTS
        )

    def by_row(weight):
        return -F.cross_entropy(net(x), y, weight, reduction="none").reshape(6, -1).sum(1)

    model, weighted = build(), row_weights * by_row(WEIGHTS)
    torch.testing.assert_close(log_likelihood(model, x, y, row_weights), weighted.detach())
    potential = kernels.NUTS(model).potential_on((x, y), {"sample_weight": row_weights.numpy()})
    position = potential.layout.flatten(at_own_weights(model))
    slopes = torch.autograd.grad(-weighted.sum(), [*net.parameters()])
    found = potential.value_and_gradient(position.expand(2, -1))[1][0] - position
    torch.testing.assert_close(
        found, torch.cat([s.flatten() for s in slopes]), atol=1e-4, rtol=1e-4
    )

    posterior = reloaded(point(model), tmp_path, build())
    torch.testing.assert_close(posterior.predict(x).probs, logits.softmax(1).movedim(1, -1))
    scores = by_row(None).detach()
    torch.testing.assert_close(pointwise(exported(posterior, x, y))[0], scores[scores != 0])
    if not is_soft:
        found = pyrobnn.evaluation.scores(posterior.predict(x).subset(y >= 0), y[y >= 0])
        assert found["log_likelihood"] == pytest.approx(
            -F.cross_entropy(logits, y).item(), rel=1e-5
        )
    assert posterior.diagnose(x, y, row_weights)["Pareto k"]
    runs = []
    for mode in ("graph", False):
        torch.manual_seed(0)
        svi = SVI(model, guides.AutoMeanField(model), compile=mode)
        runs.append(svi.fit(x, y, row_weights, batch_size=3, num_steps=4, progress=False).losses)
    assert runs[0] == pytest.approx(runs[1], rel=1e-5)


def test_soft_and_weighted_binary_labels_are_torchs_too():
    net, x, y = nn.Linear(2, 3), torch.randn(5, 2), torch.rand(5, 3)
    for labels, is_soft in ((y, True), (y.round(), False)):
        model = BNN(
            net, likelihood=likelihoods.Bernoulli(soft_labels=is_soft), class_weights=[1, 4]
        )
        expected = F.binary_cross_entropy_with_logits(
            net(x), labels, reduction="none", pos_weight=torch.tensor(4.0)
        )
        torch.testing.assert_close(log_likelihood(model, x, labels), -expected.sum(1).detach())
    with pytest.raises(ValueError, match="soft_labels=True"):
        model(x, y)


@pytest.mark.parametrize("channels", [1, 2])
def test_regression_of_images_has_a_noise_for_each_channel(channels, tmp_path):
    net, x = nn.Conv2d(3, channels, 1), torch.randn(5, 3, 4, 6)
    scale, y = torch.tensor([0.5, 2.0])[:channels], torch.randn(5, channels, 4, 6)
    y[:, :, 0, ::2] = math.nan
    model, mean, by_channel = BNN(net, ignore=math.nan), net(x).detach(), scale[:, None, None]
    expected = torch.tensor(stats.norm.logpdf(y, mean, by_channel)).nansum((1, 2, 3)).float()
    for targets in (y, y.squeeze(1)):
        torch.testing.assert_close(
            log_likelihood(model, x, targets, scale=scale.squeeze()), expected
        )
    posterior = reloaded(point(model, scale=scale.squeeze()), tmp_path, BNN(net, ignore=math.nan))
    found = posterior.predict(x[..., :3])  # another size of image
    torch.testing.assert_close(found.mean, mean[..., :3])
    torch.testing.assert_close(found.aleatoric, by_channel.square().expand(5, -1, 4, 3))
    torch.testing.assert_close(pointwise(exported(posterior, x, y))[0], expected)


def test_other_likelihoods_read_channels_first_too():
    net, x, y = nn.Conv1d(3, 4, 1), torch.randn(5, 3, 6), torch.randn(5, 2, 6)
    mean, raw = net(x).detach().chunk(2, 1)
    model = BNN(net, likelihood=likelihoods.HeteroscedasticGaussian(0.0))
    expected = torch.distributions.Normal(mean, F.softplus(raw)).log_prob(y).sum((1, 2))
    torch.testing.assert_close(log_likelihood(model, x, y), expected)
    squeezed = BNN(Using(lambda x, layer: layer(x).squeeze(1), nn.Conv2d(1, 1, 1)))
    assert sites_of(squeezed, torch.randn(2, 1, 3, 4))["likelihood.scale"]["value"].shape == ()


def test_a_shape_that_reads_both_ways_says_which_was_taken():
    net, x, y = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 3, 3), torch.randint(3, (4, 3, 3))
    logits, classes = net(x).detach(), likelihoods.Categorical()
    first, last = (-F.cross_entropy(v, y, reduction="sum") for v in (logits, logits.movedim(-1, 1)))
    moved = Using(lambda x, layer: layer(x).permute(0, 2, 3, 1), net)
    for network, given, said, expected in (
        (net, x, "read first", first),
        (moved, x, "read last", first),
        (nn.Identity(), logits, "read last", last),
    ):
        with pytest.warns(PyrobnnWarning, match=said):
            found = log_likelihood(BNN(network, likelihood=classes), given, y)
        torch.testing.assert_close(found.sum(), expected)
    for axis, expected in ((1, first), (-1, last)):
        model = BNN(net, likelihood=classes, channel_axis=axis)
        torch.testing.assert_close(log_likelihood(model, x, y).sum(), expected)
    with pytest.raises(ValueError, match="pass channel_axis=1"), pytest.warns(PyrobnnWarning):
        BNN(nn.Identity(), likelihood=classes)(torch.randn(4, 3, 5, 6), torch.zeros(4, 5, 6))


@pytest.mark.parametrize(
    ("ending", "likelihood"),
    [
        (nn.Softmax(1), likelihoods.Categorical()),
        (nn.Sigmoid(), likelihoods.Bernoulli()),
        (Using(lambda x: torch.sigmoid(x).reshape(-1, 3)), likelihoods.Bernoulli()),
    ],
)
def test_a_final_softmax_or_sigmoid_is_not_applied_twice(ending, likelihood):
    net, x = nn.Sequential(nn.Linear(2, 3), ending), 10 * torch.randn(4, 2)
    with pytest.warns(PyrobnnWarning, match="ends in a (softmax|sigmoid)"):
        found = point(BNN(net, likelihood=likelihood)).predict(x).mean
    torch.testing.assert_close(found, net(x).detach())
    torch.testing.assert_close(
        point(BNN(net, likelihood=likelihoods.Gaussian(1.0))).predict(x).mean, net(x).detach()
    )


def weighted_line():
    x, weights = torch.randn(12, 1), torch.arange(12) % 4
    y = torch.cat([x, -x], 1) + torch.randn(12, 2)
    y[::3, 0] = math.nan
    counts = weights[:, None] * ~y.isnan()
    precision = 1 + (counts * x.square()).sum(0)
    model = BNN(
        nn.Linear(1, 2, bias=False), priors.Normal(1.0), likelihoods.Gaussian(1.0), ignore=math.nan
    )
    return model, (x, y, weights), (counts * x * y).nansum(0) / precision, 1 / precision


def test_a_weighted_row_counts_as_so_many_rows_and_a_missing_cell_as_none():
    model, data, mean, variance = weighted_line()
    assert_near(fitted_guide(model, *data).posterior(), "weight", mean, variance)
    laplace = pyrobnn.Laplace(model, "full").fit(
        *data, num_steps=400, learning_rate=0.1, progress=False
    )
    torch.testing.assert_close(laplace.mean["weight"][:, 0], mean, atol=1e-3, rtol=0)
    torch.testing.assert_close(laplace.stddev["weight"][:, 0].square(), variance)
    stock = pyro.infer.SVI(
        model, guides.AutoMeanField(model), pyro.optim.Adam({}), pyro.infer.Trace_ELBO()
    )
    assert math.isfinite(stock.step(*data))
    noisy = pyrobnn.NoisyKFAC(model, compile="graph")
    noisy.fit(*data, num_steps=800, progress=False)
    assert ((noisy.posterior().mean["weight"][:, 0] - mean).abs() < variance.sqrt()).all()


def test_per_example_gradients_count_a_weight_once(monkeypatch):
    (model, (x, y, weights), _, _), seen = weighted_line(), {}
    monkeypatch.setattr(
        diagonal,
        "diagonal_updates",
        lambda *given: (
            seen.update({n: v for (kind, n), v in given[1].items() if kind == "squares"}) or []
        ),
    )
    pyrobnn.VOGN(model, init_scale=1e-9).step(x, y, weights)
    slopes = (model.net.module(x) - y) * x
    torch.testing.assert_close(seen["weight"][:, 0], (weights[:, None] * slopes.square()).nansum(0))


def test_a_padding_row_adds_no_uncertainty():
    net = Using(lambda tokens, table: table(tokens).sum(1), nn.Embedding(5, 1, padding_idx=0))
    model = BNN(net, priors.Normal(1.0), likelihoods.Gaussian(0.5))
    tokens = torch.randint(5, (30, 3))
    counts = F.one_hot(tokens, 5).sum(1)[:, 1:].float()
    covariance = (counts.T @ counts / 0.25 + torch.eye(4)).inverse()
    posterior = pyrobnn.Laplace(model, "full").fit(tokens, torch.randn(30), num_steps=0)
    plain, padded = torch.tensor([[1, 2]]), torch.tensor([[1, 2, 0, 0, 0, 0]])
    torch.testing.assert_close(posterior.output_moments(padded)[1].sum(), covariance[:2, :2].sum())
    torch.testing.assert_close(
        *(posterior.predict(given, seed=0).means for given in (plain, padded))
    )
    learned = BNN(net, likelihood=likelihoods.Gaussian(0.5), only=[])
    members = pyrobnn.Ensemble(learned, 3).fit(tokens, torch.randn(30), num_steps=5, progress=False)
    torch.testing.assert_close(members.predict(plain).means, members.predict(padded).means)


@pytest.mark.parametrize("is_cast_later", [False, True])
def test_a_bfloat16_network_is_inferred_in_float32(is_cast_later):
    x = torch.randn(2000, 2).bfloat16()
    y = (x.float() @ torch.tensor([1.3, -2.1]) + 0.1 * torch.randn(2000)).bfloat16()
    covariance = (x.float().T @ x.float() / 0.01 + torch.eye(2)).inverse()
    mean = covariance @ x.float().T @ y.float() / 0.01
    net = nn.Linear(2, 1, bias=False).to(torch.float32 if is_cast_later else torch.bfloat16)
    model = BNN(net, priors.Normal(1.0), likelihoods.Gaussian(0.1))
    model = model.bfloat16() if is_cast_later else model
    posterior = pyrobnn.Laplace(model).fit(x, y, num_steps=500, learning_rate=0.1, progress=False)
    assert_near(posterior, "weight", mean, covariance.diagonal())


def test_a_hand_written_site_in_bfloat16_is_warned_of():
    def model():
        pyro.sample("w", pyro.distributions.Normal(torch.zeros((), dtype=torch.bfloat16), 1.0))

    with pytest.warns(PyrobnnWarning, match="'w' is torch.bfloat16"):
        guides.AutoMeanField(model)()


class Graph(nn.Module):
    def __init__(self, adjacency=None):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        self.register_buffer("adjacency", adjacency)

    def forward(self, x, adjacency=None):
        adjacency = self.adjacency if adjacency is None else adjacency
        if adjacency.dtype == torch.long:
            return torch.zeros(len(x), 1).index_add(0, adjacency[0], self.layer(x)[adjacency[1]])
        return adjacency @ self.layer(x)


@pytest.mark.parametrize("form", ["coo input", "csr input", "coo buffer", "csr buffer", "edges"])
def test_a_sparse_graph_equals_a_dense_one(form, tmp_path):
    dense, x, y = (torch.rand(7, 7) < 0.4).float(), torch.randn(7, 2), torch.randn(7)
    sparse = dense.nonzero().T if form == "edges" else getattr(dense, f"to_sparse_{form[:3]}")()
    results = []
    for adjacency in (dense, sparse):
        torch.manual_seed(0)
        net, given = (Graph(adjacency), x) if "buffer" in form else (Graph(), (x, adjacency))
        model = BNN(net, likelihood=likelihoods.Gaussian(1.0))
        svi = SVI(model, guides.AutoMeanField(model), compile="graph")
        svi.fit(given, y, num_steps=4, progress=False, checkpoint=tmp_path / str(len(results)))
        sampler = pyrobnn.MCMC(
            kernels.HMC(model), 3, 0, num_chains=2, compile="graph", progress=False
        )
        members = pyrobnn.Ensemble(model, 2).fit(given, y, num_steps=2, progress=False)
        posteriors = svi.guide.posterior(), sampler.run(given, y).posterior(), members
        results.append([reloaded(p, tmp_path).predict(given, seed=0).mean for p in posteriors])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="independent rows"):
        pyrobnn.Laplace(model).fit(given, y, num_steps=0)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, (torch.tensor([0, -100]),), r"ignore=-100"),
        ({"class_weights": [1, 2]}, (torch.tensor([0, 1]),), "2 entries, and the likelihood has 3"),
        ({"class_weights": [1, -2, 1]}, (), "none negative"),
        ({"ignore": "nan"}, (), "ignore must be a number"),
        ({"channel_axis": 2}, (), "channel_axis must be"),
        ({}, (torch.tensor([0, 1]), torch.tensor([1.0, -1.0])), "not negative; see index 1"),
        ({}, (torch.tensor([0, 1]), torch.ones(3)), "each of the 2 rows"),
        ({}, (torch.ones(2, 3),), "sum to 1"),
        ({"ignore": math.nan}, (torch.tensor([[math.nan, 0.5, 0.5]] * 2),), "partly missing"),
        ({}, (torch.tensor([0, math.nan]),), r"ignore=float\('nan'\)"),
    ],
)
def test_bad_targets_and_options_are_named(options, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BNN(nn.Linear(2, 3), likelihood=likelihoods.Categorical(), **options)(
            torch.ones(2, 2), *given
        )


def test_a_file_from_before_outputs_were_interpreted_predicts_as_it_did(tmp_path):
    """The first has a noise for each position, and the second two sigmoids. Weights are one."""
    files, x = Path(__file__).parents[1] / "files", torch.ones(1, 1, 3)
    posterior = pyrobnn.load(files / "v1-channels-last.safetensors", BNN(nn.Conv1d(1, 2, 1)))
    for loaded in (posterior, reloaded(posterior, tmp_path)):
        assert loaded.predict(x).stddev.tolist() == [[[1, 2, 3]] * 2]
    model = BNN(nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()), likelihood=likelihoods.Bernoulli())
    with pytest.warns(PyrobnnWarning, match="as it did in the saved fit"):
        found = pyrobnn.load(files / "v1-sigmoid.safetensors", model).predict(torch.ones(1, 1)).mean
    assert found.item() == pytest.approx(torch.tensor(2.0).sigmoid().sigmoid().item())
