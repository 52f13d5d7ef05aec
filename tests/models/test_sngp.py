import pytest
import torch
from torch import nn

from pyrobnn import BNN, SVI, guides, likelihoods, models
from pyrobnn.models.sngp import RandomFeatures
from pyrobnn.models.spectral_norm import SpectralBound
from tests.problems import assert_mean


def test_random_features_tend_to_the_rbf_kernel():
    x = torch.randn(4, 3)
    products = torch.stack([(phi := RandomFeatures(3, 50, 1.7)(x)) @ phi.T for _ in range(300)])
    assert_mean(products, (-torch.cdist(x, x).square() / (2 * 1.7**2)).exp())


def operator_norm(layer, shape):
    jacobian = torch.func.jacrev(lambda x: layer(x).flatten())(torch.zeros(1, *shape))
    return torch.linalg.matrix_norm(jacobian.flatten(1), 2).item()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(5, 3), (5,)),
        (lambda: nn.Conv1d(4, 2, 3, padding=1, groups=2), (4, 40)),
        (lambda: nn.Conv2d(2, 2, 3, padding=1), (2, 14, 14)),
        (lambda: nn.Conv2d(1, 1, 7, padding=3), (1, 30, 30)),
        (lambda: nn.ConvTranspose2d(2, 1, 3), (2, 14, 14)),
    ],
)
def test_the_bound_holds_for_the_layer_as_an_operator_and_only_scales_down(layer, shape):
    layer = layer()
    layer.weight.data.abs_()  # such a filter's operator norm is far above its matrix's
    norm = operator_norm(layer, shape)
    assert operator_norm(SpectralBound(layer, norm / 3).eval(), shape) == pytest.approx(
        norm / 3, rel=0.03
    )
    x = torch.randn(2, *shape)
    assert SpectralBound(layer, 2 * norm)(x).equal(layer(x))


@pytest.mark.parametrize("training", [True, False])
def test_the_bound_follows_svi_in_either_mode_and_only_the_head_is_random(training):
    x = torch.randn(50, 3)
    backbone = nn.Linear(3, 3)
    original = backbone.weight.clone()
    model = BNN(models.SNGP(backbone, 3, 1, norm_bound=0.5, num_random_features=20))
    assert [row.name for row in model.net.summary() if row.role == "random"] == ["head.weight"]
    net = model.train(training).net.module
    frozen = [buffer.clone() for buffer in net.features.buffers()]
    guide = guides.AutoHetSNGP(model, backbone_scale=None)  # so that the weights outgrow the bound
    SVI(model, guide).fit(x, x[:, 0].sin(), num_steps=150, progress=False)
    assert torch.linalg.matrix_norm(net.backbone.net.weight, 2) > 0.6
    assert operator_norm(net.backbone.eval(), (3,)) == pytest.approx(0.5, rel=0.03)
    torch.testing.assert_close([*net.features.buffers(), backbone.weight], [*frozen, original])


@pytest.mark.parametrize("training", [True, False])
def test_two_cold_classes_have_the_probit_probability(training):
    likelihood = likelihoods.HeteroscedasticCategorical(1e-3, 2**15, num_outputs=2).train(training)
    output = torch.randn(6, 8)
    mean, scale = output[:, :2], nn.functional.softplus(output[:, 2:4]) + 1e-3
    variance = scale.square().sum(1) + (output[:, 4:6] - output[:, 6:]).square().sum(1)
    expected = torch.special.ndtr((mean[:, 0] - mean[:, 1]) / variance.sqrt())
    first, second = (likelihood.distribution(output).probs[:, 0] for _ in range(2))
    torch.testing.assert_close(first, expected, atol=4 * 0.5 / 2**7.5, rtol=0)
    assert first.equal(second) != training


def test_several_targets_have_low_rank_noise():
    output = torch.randn(3, 6)
    found = likelihoods.HeteroscedasticGaussian(0.0, num_outputs=2).distribution(output)
    loadings, own = output[:, 4:, None], nn.functional.softplus(output[:, 2:4]).square()
    torch.testing.assert_close(found.covariance_matrix, loadings @ loadings.mT + own.diag_embed())


def test_shared_loadings_differ_between_rows_by_one_factor_for_each_class():
    net = models.SNGP(nn.Identity(), 2, 3, 4, shared_loadings=True)
    loadings = net(torch.randn(2, 2))[:, 6:].reshape(2, 3, 4)
    ratio = loadings[0] / loadings[1]
    torch.testing.assert_close(ratio, ratio[:, :1].expand(3, 4))


@pytest.mark.parametrize(
    ("make", "shape", "parameters"),
    [
        (lambda n: models.MLP(784, [400, 400], n), (784,), 478_410),
        (lambda n: models.MLP(2, [8, 8], n, residual=True), (2,), 24 + 72 + 90),
        (models.LeNet, (1, 28, 28), 431_080),
        (models.ResNet, (3, 32, 32), 273_066),
    ],
)
def test_the_architectures_have_their_sizes_and_keep_rows_apart(make, shape, parameters):
    net, x = make(10), torch.randn(3, *shape)
    assert sum(parameter.numel() for parameter in net.parameters()) == parameters
    torch.testing.assert_close(net(x)[:1], net(x[:1]), atol=1e-5, rtol=1e-4)
    assert net[:-1](x).shape == make(None)(x).shape == (3, net.num_features)
