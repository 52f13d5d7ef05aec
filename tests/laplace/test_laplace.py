import math
from pathlib import Path

import numpy as np
import pandas
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import pyrobnn
from pyrobnn import BNN, BayesianNet, Laplace, PyrobnnWarning, evaluation, likelihoods, priors
from pyrobnn.curvature import information
from tests.laplace.brute_force import BruteForce, gaussian_evidence
from tests.problems import TWO_WEIGHTS, assert_mean, assert_moments, mlp, regression_data, sites_of

FILE = Path(__file__).parents[1] / "files" / "v1-laplace.safetensors"


def at_weights(model, *data, curvature="full", **options):
    return Laplace(model, curvature, **options).fit(*data, num_steps=0, progress=False)


@pytest.mark.parametrize(
    ("curvature", "evidence"), [("full", -4.609036), ("kfac", -4.609036), ("diagonal", -4.667928)]
)
def test_a_linear_gaussian_model_gets_its_exact_answer(curvature, evidence):
    posterior = Laplace(TWO_WEIGHTS.model(), curvature).fit(
        *TWO_WEIGHTS.data, num_steps=300, learning_rate=0.1, progress=False
    )
    assert posterior.log_evidence == pytest.approx(evidence, abs=1e-5)
    covariance = torch.eye(2) / 3 if curvature == "diagonal" else TWO_WEIGHTS.covariance
    assert_moments(posterior.sample(4000)["weight"][:, 0], TWO_WEIGHTS.mean, covariance)
    torch.testing.assert_close(posterior.stddev["weight"][0], covariance.diagonal().sqrt())
    mean, variance = posterior.output_moments(torch.ones(1, 2))
    assert (float(mean), float(variance)) == pytest.approx(
        (1.25, float(covariance.sum())), abs=1e-4
    )


def test_minibatches_find_the_same_mode():
    x, y = regression_data(200, 2)
    model = BNN(nn.Linear(2, 1, bias=False), priors.Normal(0.05), likelihoods.Gaussian(0.5))
    posterior = Laplace(model).fit(x, y, num_steps=600, batch_size=50, progress=False)
    assert posterior.log_evidence == pytest.approx(
        float(gaussian_evidence(x, y, 400, 0.5)), abs=0.01
    )


class Mixed(nn.Module):
    """An embedding, a normalisation and a layer that is used twice: none can be tapped."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(4, 3), nn.LayerNorm(3)
        self.twice, self.each, self.out = nn.Linear(3, 3), nn.Linear(3, 2), nn.Linear(2, 3)

    def forward(self, tokens):
        hidden = self.twice(self.twice(self.norm(self.embed(tokens))).tanh())
        return self.out(self.each(hidden).tanh().mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True)
        self.attend = nn.MultiheadAttention(2, 1, batch_first=True)
        self.out = nn.Linear(2, 3)

    def forward(self, x):
        states = self.lstm(x)[0]
        return self.out(self.attend(states, states, states, need_weights=False)[0][:, -1])


def convolutional():
    layers = [nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3))


NETWORKS = {
    "dense": (lambda: mlp(2, 4, 3), lambda n: torch.randn(n, 2).double()),
    "convolutional": (convolutional, lambda n: torch.randn(n, 2, 4, 4).double()),
    "mixed": (Mixed, lambda n: torch.randint(4, (n, 5))),
    "recurrent": (Recurrent, lambda n: torch.randn(n, 3, 2).double()),
}
LIKELIHOODS = {
    "Gaussian": (
        likelihoods.Gaussian([0.5, 1.0, 2.0]),
        lambda f: dist.Normal(f, f.new_tensor([0.5, 1.0, 2.0])),
    ),
    "Categorical": (likelihoods.Categorical(), lambda f: dist.Categorical(logits=f)),
    "Bernoulli": (likelihoods.Bernoulli(), lambda f: dist.Bernoulli(logits=f)),
    "Poisson": (likelihoods.Poisson(), lambda f: dist.Poisson(f.exp())),
}


def problem(network="dense", family="Categorical", empirical=False, only="", rows=9):
    (build, inputs), (likelihood, distribution) = NETWORKS[network], LIKELIHOODS[family]
    net, x = build().double(), inputs(rows)
    y = distribution(torch.zeros(rows, 3).double()).sample()
    scales = {name: 0.5 + 0.25 * i for i, (name, _) in enumerate(net.named_parameters())}
    model = BNN(net, {name: priors.Normal(s) for name, s in scales.items()}, likelihood)

    def log_prob(output, target):
        with pyro.validation_enabled(False):
            return distribution(output).log_prob(target).sum()

    kept = {name: scale for name, scale in scales.items() if name.startswith(only)}
    return model, (x, y), BruteForce(net, x, y, log_prob, kept, empirical)


def assert_agrees(posterior, exact, x, curvature):
    assert posterior.log_evidence == pytest.approx(exact.log_evidence(curvature), abs=1e-5)
    torch.testing.assert_close(
        posterior.output_moments(x), exact.moments(x, curvature), atol=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize("kind", ["ggn", "empirical"])
@pytest.mark.parametrize("curvature", ["full", "diagonal"])
@pytest.mark.parametrize(
    ("network", "family"),
    [*(("dense", f) for f in LIKELIHOODS), *((n, "Categorical") for n in list(NETWORKS)[1:])],
)
def test_evidence_and_predictive_equal_a_brute_force_computation(network, family, curvature, kind):
    model, (x, y), exact = problem(network, family, kind == "empirical")
    posterior = at_weights(model, x, y, curvature=curvature, information=kind)
    assert_agrees(posterior, exact, x[:3], curvature)


@pytest.mark.parametrize(("subset", "prefix"), [("last_layer", "2."), (["0.w*"], "0.weight")])
def test_a_subset_is_conditional_on_the_other_weights(subset, prefix):
    model, (x, y), exact = problem(only=prefix, family="Gaussian")
    posterior = at_weights(model, x, y, subset=subset)
    assert_agrees(posterior, exact, x, "full")
    assert posterior.sample(3)["0.bias"][2].equal(model.net.module[0].bias)
    assert not posterior.stddev["0.bias"].any()
    mean, covariance = exact.moments(x[:1], "full")
    assert_moments(posterior.predict(x[:1], num_samples=3000).means[:, 0], mean[0], covariance[0])


@pytest.mark.parametrize("network", NETWORKS)
def test_predictions_go_through_the_linearised_network(network):
    model, (x, y), exact = problem(network, "Gaussian")
    outputs, jacobians = exact.linearise(x)
    for dtype in (torch.float64, torch.float32):
        posterior = at_weights(model.to(dtype), x, y, curvature="diagonal")
        draws = posterior.sample(5, seed=1)
        flat = torch.cat([draws[name].flatten(1) for name in exact.names], 1).double()
        expected = outputs + torch.einsum("nkd,sd->snk", jacobians, flat - exact.mode)
        found = posterior.predict(x, num_samples=5, seed=1).means
        torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=1e-4)


def test_a_recorded_graph_keeps_the_weights_outside_the_subset(no_compiler_needed):
    model, (x, y), _ = problem()
    posterior = at_weights(model, x, y, curvature="kfac", subset="2.*", linearised=False)
    found = [
        posterior.predict(x, num_samples=30, chunk_size=10, seed=0, compile=mode).probs
        for mode in (False, True)
    ]
    torch.testing.assert_close(*found)


def test_unlinearised_predictions_go_through_the_network_itself():
    model, (x, y), exact = problem(family="Gaussian")
    posterior = at_weights(model, x, y, linearised=False)
    flat = torch.cat([posterior.sample(1, seed=1)[name].flatten() for name in exact.names])
    found = posterior.predict(x, num_samples=1, seed=1).means[0]
    torch.testing.assert_close(found, exact.outputs(flat, x))


def test_kronecker_factors_equal_those_worked_out_by_hand():
    """For a convolution, A is a mean over rows and positions, and S a sum over both."""
    net = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).double()
    x, y = torch.randn(300, 1, 3, 3).double(), torch.randint(3, (300,))
    posterior = at_weights(
        BNN(net, priors.Normal(0.5), likelihoods.Categorical()), x, y, curvature="kfac"
    )
    with torch.no_grad():
        hidden, probs = net[:3](x), net(x).softmax(-1)
        outer = probs.diag_embed() - probs[:, :, None] * probs[:, None]
        back = (net[3].weight * (1 - hidden**2)[:, None]).unflatten(-1, (2, 4))
        patches = F.unfold(x, 2).mT.flatten(0, 1)
        inner = torch.einsum("nkct,nkl,nldt->cd", back, outer, back)
        blocks = {
            "0.weight": torch.kron(inner.contiguous(), patches.T @ patches / len(patches)),
            "0.bias": inner,
            "3.weight": torch.kron(outer.sum(0), hidden.T @ hidden / len(x)),
            "3.bias": outer.sum(0),
        }
        evidence = -F.cross_entropy(net(x), y, reduction="sum")
        for name, block in blocks.items():
            precision, mode = block + 4 * torch.eye(len(block)), net.get_parameter(name).flatten()
            evidence -= (4 * mode @ mode + (precision / 4).logdet()) / 2
            assert_moments(
                posterior.sample(3000)[name].flatten(1)[:, :4],
                mode[:4],
                precision.inverse()[:4, :4],
            )
            torch.testing.assert_close(
                posterior.stddev[name].flatten() ** 2, precision.inverse().diagonal()
            )
    assert posterior.log_evidence == pytest.approx(float(evidence), abs=1e-6)


@given(st.lists(st.floats(-60, 60), min_size=2, max_size=6))
def test_the_columns_of_a_class_make_up_its_hessian(values):
    logits = torch.tensor([values], dtype=torch.float64, requires_grad=True)

    def model():
        with pyro.plate("data", 1):
            pyro.sample("y", dist.Categorical(logits=logits), obs=torch.zeros(1).long())

    found = information.columns([sites_of(model)["y"]], "data", False)
    root = torch.cat([torch.autograd.grad(s, logits, w, retain_graph=True)[0] for s, w in found])
    probs = logits.detach()[0].softmax(0)
    torch.testing.assert_close(root.T @ root, probs.diag() - probs.outer(probs))


@pytest.mark.parametrize("steps", [0, 400])
def test_an_unknown_noise_scale_is_fitted_and_integrated_out(steps):
    """Against quadrature. The approximation's own error falls as 1 / rows."""
    x = torch.randn(300, 2).double()
    y, net = x.sum(1) + 0.5 * torch.randn(300), nn.Linear(2, 1, bias=False).double()
    net.weight.data = torch.linalg.lstsq(x, y[:, None]).solution.T * (steps == 0)
    posterior = Laplace(BNN(net, priors.Normal(1.0))).fit(
        x, y, num_steps=steps, learning_rate=0.1, progress=False
    )
    grid = torch.linspace(0.35, 0.7, 50).double()
    joint = torch.stack([gaussian_evidence(x, y, 1, s) for s in grid])
    joint += dist.HalfNormal(1.0).log_prob(grid) + (grid[1] - grid[0]).log()
    assert posterior.log_evidence == pytest.approx(float(joint.logsumexp(0)), abs=0.03)
    mean = joint.softmax(0) @ grid
    deviation = (joint.softmax(0) @ (grid - mean) ** 2).sqrt()
    assert float(posterior.mean["likelihood.scale"]) == pytest.approx(float(mean), rel=0.01)
    assert float(posterior.stddev["likelihood.scale"]) == pytest.approx(float(deviation), rel=0.03)


def test_a_hand_written_program_with_offsets_weights_and_a_mask_is_exact():
    f = BayesianNet(nn.Linear(2, 1, bias=False).double(), priors.Normal(1.0), name="f")

    def model(x, group, kept, y=None):
        with pyro.plate("groups", 3):
            offset = pyro.sample("offset", dist.Normal(x.new_zeros(()), 2.0))
        mean = f(x).squeeze(-1) + offset[group]
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=kept), pyro.poutine.scale(scale=4):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x, y = (part.double() for part in regression_data(20, 2))
    group, kept = torch.arange(20) % 3, torch.arange(20) % 4 > 0
    posterior = Laplace(model, "full").fit(
        x, group, kept, y, num_steps=400, learning_rate=0.1, progress=False
    )
    design = torch.cat([x, F.one_hot(group)], 1)[kept]
    exact = gaussian_evidence(design, y[kept], torch.tensor([1, 1, 0.25, 0.25, 0.25]), 0.5)
    # A density to the fourth power is one of half the width, times a constant.
    constant = math.log(0.5) - 1.5 * math.log(2 * math.pi)
    assert posterior.log_evidence == pytest.approx(float(exact) + 15 * constant, abs=1e-4)


def test_views_of_a_row_count_as_one_row():
    net, x, y = mlp(2, 3, 3).double(), torch.randn(7, 4, 2).double(), torch.randint(3, (7,))
    likelihood = likelihoods.Augmented(likelihoods.Categorical(), average="logits")

    class Averaged(nn.Sequential):
        def forward(self, x):
            return super().forward(x).mean(1)

    scales = dict.fromkeys(dict(net.named_parameters()), 1.0)
    exact = BruteForce(Averaged(*net), x, y, lambda f, t: f.log_softmax(0)[t], scales)
    for curvature in ("full", "diagonal"):
        posterior = at_weights(BNN(net, priors.Normal(1.0), likelihood), x, y, curvature=curvature)
        assert_agrees(posterior, exact, x, curvature)
    # KFAC measures the true diagonal in another basis, so each tensor keeps its total curvature.
    posterior = at_weights(BNN(net, priors.Normal(1.0), likelihood), x, y, curvature="kfac")
    totals = [float((part._scale**-2 - 1).sum()) for part in posterior._source.gaussian.parts]
    assert totals == pytest.approx(
        [float(d.sum()) for d in exact.curvature.diagonal().split(exact.sizes)]
    )
    assert posterior.log_evidence < exact.log_evidence("full")


def test_data_as_people_hold_them_give_one_answer():
    (x, y), net = regression_data(600), mlp(3, 4, 1)
    loader = DataLoader(TensorDataset(x, y), batch_size=70, shuffle=True)
    forms = [(x, y), (pandas.DataFrame(x.double().numpy()), np.asarray(y)[:, None]), (loader,)]
    model = BNN(net, likelihood=likelihoods.Gaussian(0.5), num_data=600)
    first, *rest = (at_weights(model, *form, curvature="kfac").log_evidence for form in forms)
    assert rest == pytest.approx([first] * 2, rel=1e-5)


def test_learned_parameters_and_statistics_are_those_of_the_mode():
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    model, (x, y) = BNN(net, likelihood=likelihoods.Gaussian(0.1), only="3.*"), regression_data(50)
    options = {"num_steps": 50, "progress": False, "seed": 0}
    mode = pyrobnn.Ensemble(model, 1).fit(x, y, **options).predict(x).mean
    posterior = Laplace(model).fit(x, y, **options)
    torch.testing.assert_close(posterior.output_moments(x)[0][:, 0], mode, atol=1e-4, rtol=0)
    assert_mean(posterior.predict(x[:3]).means, mode[:3])


@pytest.mark.parametrize("curvature", ["kfac", "full", "diagonal"])
def test_it_is_saved_tempered_exported_and_diagnosed_like_any_posterior(curvature, tmp_path):
    model, (x, y), exact = problem(rows=30)
    posterior = at_weights(model, x, y, curvature=curvature, subset=["0.*", "2.weight"])
    posterior._tempered(2.0, (x,), {}).save(tmp_path / "p")
    loaded = pyrobnn.load(tmp_path / "p", model)
    assert loaded.log_evidence == posterior.log_evidence
    expected = posterior.predict(x, seed=0).tempered(2.0)
    torch.testing.assert_close(loaded.predict(x, seed=0).probs, expected.probs)
    exported = posterior.to_arviz(x, y, num_samples=40, num_prior_samples=3)
    flat = torch.cat(
        [torch.tensor(exported["prior"][n].values[0, 0]).flatten() for n in exact.names]
    )
    torch.testing.assert_close(
        torch.tensor(exported["prior"]["output"].values[0, 0]), exact.outputs(flat, x)
    )
    assert "one mode" in str(posterior.diagnose(x, y, num_samples=40))
    assert evaluation.compare({"it": posterior}, x, y).best == "it"


def stored_model():
    """The model of tests/files/v1-laplace.safetensors. It must not change."""
    return BNN(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)))


def test_a_saved_file_still_opens():
    """The expected values are worked out here, from the file's bare tensors."""
    tensors, posterior = load_file(FILE), pyrobnn.load(FILE, stored_model())
    block = {k: tensors[f"source/blocks/0/{k}"] for k in ("loc", "outputs", "inputs", "scale")}
    root = torch.kron(block["outputs"], block["inputs"]) * block["scale"].flatten()
    x, after = torch.ones(1, 2), tensors["source/constants/2.weight"][0]
    slope = after * (1 - (x[0] @ block["loc"].T + tensors["source/constants/0.bias"]).tanh() ** 2)
    expected = (slope.outer(x[0]).flatten() @ root).square().sum()
    torch.testing.assert_close(posterior.output_moments(x)[1].squeeze(), expected)
    means = posterior.predict(x, num_samples=2000).means
    assert_mean((means - posterior.output_moments(x)[0][0]) ** 2, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": priors.Laplace()}, "'0.weight' has Laplace"),
        ({"prior": {"2.bias": priors.Laplace()}}, "'2.bias' has Laplace"),
        ({"prior": priors.Hierarchical()}, r"hierarchical prior of '0.weight'.*0.weight_scale"),
        ({"prior": {"2.weight": dist.Normal(0, torch.tensor([1.0, 2.0]))}}, "one prior scale"),
        ({"likelihood": likelihoods.StudentT()}, "StudentT likelihood"),
        ({"likelihood": lambda f: dist.Normal(f, 1.0).mask(False)}, "Masked"),
        ({"only": [], "likelihood": likelihoods.Gaussian(1.0)}, "at least one latent site"),
    ],
)
def test_what_it_cannot_handle_is_refused_by_name_before_any_training(options, message):
    with pytest.raises(ValueError, match=message):
        Laplace(BNN(mlp(3, 2, 1), **options)).fit(*regression_data(), num_steps=10**5)


def test_other_priors_may_stay_outside_the_subset_and_other_likelihoods_be_empirical():
    net, (x, y) = mlp(3, 2, 1).double(), (part.double() for part in regression_data())
    prior = {"0.*": priors.Cauchy(), "2.*": priors.Normal(1.0)}
    model = BNN(net, prior, likelihoods.StudentT(4, 0.5))
    posterior = at_weights(model, x, y, information="empirical", subset="last_layer")
    scales = {"2.weight": 1.0, "2.bias": 1.0}

    def log_prob(output, target):
        return dist.StudentT(4.0, output[0], 0.5, validate_args=False).log_prob(target)

    assert_agrees(posterior, BruteForce(net, x, y, log_prob, scales, True), x, "full")


def test_fallbacks_are_named():
    model, data, _ = problem("mixed")
    with pytest.warns(PyrobnnWarning, match="curvature of embed.weight, twice.weight is diagonal"):
        at_weights(model, *data, curvature="kfac")
    with pytest.raises(ValueError, match="GiB"):
        at_weights(BNN(mlp(3, 6000, 1)), *regression_data())

    def bare(x, y, penalty=False):
        weight = pyro.sample("weight", dist.Normal(torch.zeros(3, 1), 1.0).to_event(2))
        if penalty:
            pyro.factor("penalty", -weight.square().sum())
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal((x @ weight)[:, 0], 1.0), obs=y)

    with pytest.warns(PyrobnnWarning, match="linearises only"):
        at_weights(bare, *regression_data())
    with pytest.raises(ValueError, match="curvature of 'penalty'"):
        at_weights(bare, *regression_data(), True)


def test_rows_that_are_missed_repeated_or_coupled_are_refused():
    data, model = TensorDataset(*regression_data()), BNN(mlp(3, 1))
    for options in (
        {"shuffle": True, "drop_last": True},
        {"sampler": RandomSampler(data, replacement=True)},
        {"sampler": RandomSampler(data, num_samples=40)},
    ):
        with pytest.raises(ValueError, match="each row once"):
            at_weights(model, DataLoader(data, batch_size=8, **options))
    coupled = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(3, 1))
    with pytest.raises(ValueError, match="independent rows"):
        at_weights(BNN(coupled), *data.tensors)


class Unusual(nn.Module):
    """Its layers are defined last to first, and one sees sequences with time first."""

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(3, 1), nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.body(x.transpose(0, 1)).tanh().mean(0))


@pytest.mark.parametrize(("subset", "prefix"), [(None, ""), ("last_layer", "head")])
def test_neither_the_order_of_axes_nor_that_of_layers_nor_no_grad_misleads(subset, prefix):
    net, x, y = Unusual().double(), torch.randn(4, 4, 2).double(), torch.randn(4).double()
    scales = {name: 1.0 for name, _ in net.named_parameters() if name.startswith(prefix)}
    exact = BruteForce(
        net, x, y, lambda f, t: -((f[0] - t) ** 2 + math.log(2 * math.pi)) / 2, scales
    )
    with torch.no_grad():
        model = BNN(net, priors.Normal(1.0), likelihoods.Gaussian(1.0))
        posterior = at_weights(model, x, y, subset=subset)
    assert_agrees(posterior, exact, x, "full")
    with torch.inference_mode():
        found = posterior.output_moments(x)
    torch.testing.assert_close(found, posterior.output_moments(x))
