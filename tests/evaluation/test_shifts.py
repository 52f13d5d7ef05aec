import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torch import nn

import pyrobnn
from pyrobnn import BNN, Posterior, evaluation, likelihoods
from pyrobnn.evaluation import shift_response, shifted

BILINEAR = {"order": 1, "mode": "grid-constant", "cval": -1.0}


def classifier():
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 2, bias=False))
    return BNN(net, likelihood=likelihoods.Categorical())


def uncertain():
    guide = pyrobnn.guides.AutoMeanField(classifier(), init_scale=1.0)
    return guide.posterior(torch.zeros(1, 3, 4), torch.zeros(1))


@given(st.floats(-200, 200), st.floats(-7, 7), st.floats(1, 3))
def test_images_move_as_scipy_moves_them(degrees, pixels, factor):
    images = np.random.default_rng(0).random((2, 3, 5, 8))
    matrix, centre = np.array([1, 1, 1 / factor, 1 / factor]), np.array([0, 0, 2, 3.5])
    expected = {
        ("rotation", degrees): ndimage.rotate(images, degrees, (3, 2), reshape=False, **BILINEAR),
        ("translation", pixels): ndimage.shift(images, (0, 0, 0, pixels), **BILINEAR),
        ("scaling", factor): ndimage.affine_transform(
            images, np.diag(matrix), centre - matrix * centre, **BILINEAR
        ),
    }
    for (shift, amount), moved in expected.items():
        np.testing.assert_allclose(shifted(images, shift, amount, fill=-1.0), moved, atol=1e-9)


def test_a_quarter_turn_is_anticlockwise_for_bytes_too():
    images = torch.randint(256, (2, 4, 4), dtype=torch.uint8)
    turned = shifted(images.numpy(), "rotation", 90)
    torch.testing.assert_close(turned, images.rot90(1, (1, 2)).float())


@pytest.mark.parametrize(("shift", "place"), [("rotation", 0), ("translation", 0), ("scaling", 6)])
def test_no_shift_gives_the_ordinary_prediction(shift, place):
    posterior, images, labels = uncertain(), torch.rand(5, 3, 4), torch.tensor([0, 1, 1, 0, 1])
    response = shift_response(posterior, images, labels, shift=shift, num_samples=7)
    plain = posterior.predict(images, num_samples=7, seed=0)
    assert response.probs[place].equal(plain.probs)
    assert response.entropy[place].equal(plain.entropy)
    assert response.curves["accuracy"][place] == evaluation.accuracy(plain, labels)
    assert response.log_likelihood[place].equal(plain.log_prob(labels))
    assert str(response).split()[:2] == [shift, "entropy"]


def test_every_amount_meets_the_same_draws_after_preprocessing():
    posterior, images = uncertain(), torch.rand(5, 3, 4)
    response = shift_response(posterior, images, amounts=[0, 180], preprocess=lambda x: 2 * x - 1)
    expected = posterior.predict(2 * images.flip(1, 2) - 1, seed=0).probs
    torch.testing.assert_close(response.probs[1], expected)
    assert response.accuracy is None


@pytest.mark.parametrize(("sign", "information"), [(1, 0.0), (-1, math.log(2))])
def test_mutual_information_of_agreeing_and_opposed_draws(sign, information):
    sure = torch.tensor([[9.0], [-9.0]]).expand(2, 12)
    posterior = Posterior.from_samples(classifier(), {"1.weight": torch.stack([sure, sign * sure])})
    response = shift_response(posterior, torch.ones(1, 3, 4), amounts=[0, 30])
    assert response.epistemic[:, 0].tolist() == pytest.approx([information] * 2, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": torch.rand(5, 12)}, "let preprocess="),
        ({"images": torch.rand(5, 8, 8, 3)}, "channels, height, width"),
        ({"shift": "rotate"}, "shift must be one of"),
        ({"shift": "scaling", "amounts": [0]}, "scaling must be a positive number"),
        ({"amounts": []}, "amounts has no rows"),
        ({"labels": [0, 1]}, "y has shape"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        shift_response(uncertain(), **{"images": torch.rand(5, 3, 4), **options})


def test_shrinking_by_half_averages_blocks_of_four():
    images = torch.rand(2, 8, 12)
    expected = nn.functional.pad(nn.functional.avg_pool2d(images, 2), (3, 3, 2, 2))
    torch.testing.assert_close(shifted(images, "scaling", 0.5), expected)


@pytest.mark.parametrize("column", range(10, 14))
def test_shrinking_keeps_a_thin_stroke_wherever_it_lies(column):
    image = torch.zeros(1, 28, 28)
    image[0, :, column] = 1
    assert float(shifted(image, "scaling", 0.25).sum()) == pytest.approx(28 / 16)
