import pyro
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import BNN, SVI, likelihoods, models, priors
from pyrobnn.guides import AutoHetSNGP


def gaussian_process(outputs, likelihood, noise_rank=0, prior=None, **options):
    net = models.SNGP(nn.Identity(), 2, outputs, noise_rank, num_random_features=6).double()
    return BNN(net, prior, likelihood, **options)


def features(model, x):
    return model.net.module.features(x.double())


def covariances(guide, *data):
    guide.posterior(*data)
    root = guide._heads["head.weight"].laplace.root
    return root @ root.mT


def test_regression_is_bayesian_linear_regression_on_the_features():
    x, y = torch.randn(300, 2), torch.randn(300)
    model = gaussian_process(1, likelihoods.Gaussian(2.0), prior=priors.Normal(0.3))
    guide, phi = AutoHetSNGP(model), features(model, x)
    precision = phi.T @ phi / 4 + torch.eye(6) / 0.09
    SVI(model, guide, pyro.optim.SGD({"lr": 0.02})).fit(x, y, num_steps=100, progress=False)
    torch.testing.assert_close(covariances(guide, x, y)[0], precision.inverse())
    mean = precision.inverse() @ phi.T @ y.double() / 4
    prediction = guide.posterior().predict(x[:3], num_samples=20_000)
    variance = (phi[:3] @ precision.inverse() * phi[:3]).sum(1)
    torch.testing.assert_close(guide.median()["head.weight"][0], mean)
    torch.testing.assert_close(prediction.epistemic, variance, atol=0, rtol=4 * (2 / 20_000) ** 0.5)


@pytest.mark.parametrize("form", ["per_output", "shared"])
def test_each_class_has_the_precision_of_its_own_curvature_in_any_batches(form):
    x, y = torch.randn(300, 2), torch.randint(3, (300,))
    model = gaussian_process(3, likelihoods.Categorical(), num_data=300)
    guide, phi = AutoHetSNGP(model, form), features(model, x)
    probs = model.net.module(x.double()).softmax(-1).detach()
    weights = probs * (1 - probs) if form == "per_output" else torch.ones(300, 1).double()
    expected = (torch.eye(6) + torch.einsum("nc,ni,nj->cij", weights, phi, phi)).inverse()
    loader = DataLoader(TensorDataset(x, y), batch_size=70)
    for data in ((x, y), (x, y), (loader,)):  # a second pass adds nothing to the first
        torch.testing.assert_close(covariances(guide, *data), expected)


def test_logit_noise_enters_the_curvature():
    x, y = torch.randn(5, 2), torch.randint(3, (5,))
    model = gaussian_process(3, likelihoods.HeteroscedasticCategorical(0.5), noise_rank=2)
    phi, output = features(model, x), model.net.module(x.double()).detach()

    def log_probs(outputs):
        return model.likelihood.eval().distribution(outputs).logits

    slopes = torch.func.vmap(torch.func.jacrev(log_probs))(output)[..., :3]
    fisher = (log_probs(output).exp()[..., None] * slopes.square()).sum(1)
    expected = (torch.eye(6) + torch.einsum("nc,ni,nj->cij", fisher, phi, phi)).inverse()
    torch.testing.assert_close(covariances(AutoHetSNGP(model), x, y), expected)


def test_heteroscedastic_regression_weights_each_row_by_its_own_noise():
    x, y = torch.randn(9, 2), torch.randn(9)
    model = gaussian_process(1, likelihoods.HeteroscedasticGaussian(), noise_rank=1)
    phi, (_, raw, loading) = features(model, x), model.net.module(x.double()).detach().T
    variance = (nn.functional.softplus(raw) + 1e-3).square() + loading.square()
    expected = (torch.eye(6) + phi.T / variance @ phi).inverse()
    torch.testing.assert_close(covariances(AutoHetSNGP(model), x, y)[0], expected)


def test_a_covariance_never_comes_from_held_out_rows_or_from_before_training():
    x, y = torch.randn(20, 2), torch.randn(20)
    model = gaussian_process(1, likelihoods.Gaussian())
    guide = AutoHetSNGP(model)
    svi = SVI(model, guide)
    history = svi.fit(x, y, epochs=2, validation=(x[:5], y[:5]), progress=False)
    assert len(history.validation_losses) == 2
    for _ in range(2):
        with pytest.raises(ValueError, match=r"call guide.posterior\(x, y\)"):
            guide.posterior()
        assert guide.posterior(x, y).stddev["head.weight"].min() > 0
        svi.step(x, y)
    with pytest.raises(ValueError, match="needs the targets too"):
        guide.posterior(x)


def test_the_noise_head_alone_learns_where_labels_are_unreliable():
    x = torch.rand(2000, 1) * 2 - 1
    y = (0.3 + 3 * x[:, 0].relu() * torch.randn(2000) > 0).long()
    net = models.SNGP(models.MLP(1, 8, None), 8, 2, 1, norm_bound=None, num_random_features=0)
    model = BNN(net, likelihood=likelihoods.HeteroscedasticCategorical(0.3, 16))
    guide = AutoHetSNGP(model, None)
    SVI(model, guide).fit(x, y, epochs=30, batch_size=200, progress=False)
    points = torch.tensor([[-0.5], [0.7]])
    truth = torch.special.ndtr(0.3 / (3 * points[:, 0].relu()))
    # Some 300 labels lie near each point, which gives a standard error of 0.03 at most.
    found = guide.posterior().predict(points, num_samples=1).probs[:, 1]
    torch.testing.assert_close(found, truth, atol=0.12, rtol=0)


def test_prediction_runs_the_backbone_once_for_many_draws():
    calls, backbone = [], models.MLP(2, 5000, 2)
    model = BNN(models.SNGP(backbone, 2, 1, norm_bound=None, num_random_features=6))
    posterior = AutoHetSNGP(model).posterior(x := torch.randn(500, 2), torch.randn(500))
    model.net.module.backbone.register_forward_hook(lambda *_: calls.append(None))
    posterior.predict(x, compile=False)
    assert len(calls) == 2  # one to check the model, and one for all 500 draws


def test_parts_that_do_not_fit_are_named():
    x, y = torch.randn(4, 2), torch.tensor([0, 1, 0, 1])
    with pytest.raises(ValueError, match=r"network is a models\.SNGP"):
        AutoHetSNGP(BNN(nn.Linear(2, 1)))(x)
    with pytest.raises(ValueError, match="Categorical would take for targets"):
        gaussian_process(2, likelihoods.Categorical(), noise_rank=1)
    with pytest.raises(ValueError, match="needs a Gaussian prior; it has Laplace"):
        AutoHetSNGP(gaussian_process(1, None, prior=priors.Laplace())).posterior(x, y)
    with pytest.raises(ValueError, match=r"num_features=3, but its backbone gave \(4, 2\)"):
        BNN(models.SNGP(nn.Identity(), 3, 1))(x)
    with pytest.warns(pyrobnn.PyrobnnWarning, match=r"declares 50 rows \(num_data\), but the data"):
        AutoHetSNGP(gaussian_process(1, None, num_data=50)).posterior(x, y)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = models.SNGP(nn.Identity(), 2, 3, 2, num_random_features=4)

    def forward(self, x):
        return self.inner(2 * x)


def test_an_sngp_inside_another_module_still_has_its_own_classes_also_in_inference_mode():
    x, y = torch.randn(4, 2), torch.tensor([0, 1, 2, 1])
    with pytest.raises(ValueError, match="Categorical would take for targets"):
        BNN(Wrapped(), likelihood=likelihoods.Categorical())(x, y)
    guide = AutoHetSNGP(BNN(Wrapped(), likelihood=likelihoods.HeteroscedasticCategorical()))
    posterior = guide.posterior(x, y)
    assert posterior.predict(x, num_samples=2).probs.shape == (4, 3)
    with torch.inference_mode():
        torch.testing.assert_close(guide.posterior(x, y).stddev, posterior.stddev)


def test_correlated_noise_returns_to_the_original_units():
    x, y = torch.randn(2, 5, 2).double()
    model = gaussian_process(2, likelihoods.HeteroscedasticGaussian(), noise_rank=1)
    prediction, scale = AutoHetSNGP(model).posterior(x, y).predict(x), torch.tensor([2.0, 5.0])
    found = prediction.rescale(1.0, scale).log_prob(1 + scale * y)
    torch.testing.assert_close(found, prediction.log_prob(y) - scale.double().log().sum())


def test_the_backbone_has_a_gaussian_prior_on_its_trained_matrices():
    backbone = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2).requires_grad_(False))
    model = BNN(models.SNGP(backbone, 2, 1, norm_bound=None), likelihood=likelihoods.Gaussian(1.0))
    x, y = torch.randn(5, 2), torch.randn(5)
    free, bound, usual = (
        pyrobnn.ELBO().loss(model, AutoHetSNGP(model, backbone_scale=scale), x, y)
        for scale in (None, 0.1, "auto")
    )
    squares = backbone[0].weight.square().sum().item()
    assert bound - free == pytest.approx(squares / 0.02, rel=1e-3)
    assert usual - free == pytest.approx(squares / 0.25, rel=1e-3)
    cold = [
        pyrobnn.ELBO(temperature=0.1).loss(model, AutoHetSNGP(model, backbone_scale=scale), x, y)
        for scale in (None, 0.1)
    ]
    assert cold[1] - cold[0] == pytest.approx(bound - free, rel=1e-3)
    with pytest.raises(ValueError, match="backbone_scale"):
        AutoHetSNGP(model, backbone_scale=0)


@pytest.mark.slow
def test_heteroscedastic_regression_stays_near_the_truth_however_long_it_trains():
    x = torch.randn(1300, 4)
    mean, noise = x[:, 0].sin() + 0.5 * x[:, 1], 0.1 + 0.4 * (3 * x[:, 2]).sigmoid()
    y = mean + noise * torch.randn(1300)
    best = pyro.distributions.Normal(mean, noise).log_prob(y)[300:].mean()
    net = models.SNGP(models.MLP(4, [32, 32], None, residual=True), 32, 1, noise_rank=1)
    guide = AutoHetSNGP(BNN(net, likelihood=likelihoods.HeteroscedasticGaussian()))
    svi = SVI(guide.model, guide, compile="graph")
    for _ in range(2):
        svi.fit(x[:300], y[:300], num_steps=4000, progress=False)
        prediction = guide.posterior(x[:300], y[:300]).predict(x[300:], num_samples=100)
        assert pyrobnn.evaluation.log_likelihood(prediction, y[300:]) > best - 0.25
