import io
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pyrobnn
from pyrobnn import BNN, Posterior, PyrobnnWarning, guides, likelihoods
from tests.problems import TWO_WEIGHTS, assert_mean
from tests.serving import posteriors
from tests.serving.posteriors import BUILDERS, built, by_guide, expected, grouped, numbers

pytestmark = pytest.mark.slow

OPTIONS = {"num_samples": 6, "seed": 3}


def with_weight(model):
    return Posterior.from_samples(
        model, {"w": torch.tensor([1.0, 3.0])}, *numbers(9), torch.randn(9)
    )


def observe(mean, y):
    with pyro.plate("data", len(mean)):
        return pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def weight():
    return pyro.sample("w", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize("name", BUILDERS)
def test_a_module_gives_the_prediction_for_any_rows_without_pyro(name, monkeypatch):
    posterior, inputs = built(name)
    module, given = posterior.as_module(**OPTIONS), [inputs(rows) for rows in (1, 2, 40)]
    wanted = [expected(posterior, own, **OPTIONS) for own in given]
    monkeypatch.setattr(pyro.poutine.runtime, "default_process_message", None)
    assert_close([module(*own) for own in given], wanted)


def test_a_module_has_the_exact_mean_variance_and_slope_of_a_linear_model():
    posterior = pyrobnn.Laplace(TWO_WEIGHTS.model(), "full").fit(*TWO_WEIGHTS.data, progress=False)
    x = torch.tensor([[1.0, -2.0]], requires_grad=True)
    found = posterior.as_module(4000, 0)(x)
    means, exact = found["means"], x.detach()[0] @ TWO_WEIGHTS.mean
    assert_mean(means, exact)
    assert_mean((means - exact).square(), (x @ TWO_WEIGHTS.covariance @ x.T).item())
    assert_close(found["variance"], found["epistemic"] + 1)
    (slope,) = torch.autograd.grad(found["mean"], x)
    assert_close(slope, posterior.sample(4000, seed=0)["weight"].mean(0))


@pytest.mark.parametrize("name", ["classes", "laplace", "hand-written", "weighted", "ensemble"])
def test_gradients_of_predict_and_of_the_module_are_finite_differences(name):
    posterior, inputs = built(name)
    (x, *others), module = inputs(3), posterior.as_module(**OPTIONS).double()

    def total(found):
        return (
            found["mean"].exp().flatten()[::2].sum()
            + found["variance"].sum()
            + found["epistemic"].sum()
        )

    precise = x.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: total(module(x, *others)), precise)
    (wanted,) = torch.autograd.grad(total(module(precise, *others)), precise)
    for _ in range(2):
        posterior.predict(x, *others, **OPTIONS)  # a recorded request must not swallow the gradient
    prediction = posterior.predict(x.requires_grad_(), *others, **OPTIONS)
    (slope,) = torch.autograd.grad(
        total({n: getattr(prediction, n) for n in module(x, *others)}), x
    )
    assert wanted.abs().max() > 1e-3
    assert_close(slope, wanted.float(), atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        assert not posterior.predict(x, *others, **OPTIONS).mean.requires_grad


def test_output_moments_carry_the_exact_gradient():
    posterior = pyrobnn.Laplace(TWO_WEIGHTS.model(), "full").fit(*TWO_WEIGHTS.data, progress=False)
    x = torch.tensor([[1.0, -2.0]], requires_grad=True)
    mean, covariance = posterior.output_moments(x)
    assert_close(torch.autograd.grad(mean, x, retain_graph=True)[0], posterior.mean["weight"])
    assert_close(torch.autograd.grad(covariance, x)[0], 2 * x.detach() @ TWO_WEIGHTS.covariance)


def test_a_loaded_posterior_knows_its_inputs_and_the_module_is_an_ordinary_one(tmp_path):
    posterior, inputs = built("hand-written")
    posterior.save(tmp_path / "file")
    module = pyrobnn.load(tmp_path / "file", posteriors.counts_by_group()).as_module(**OPTIONS)
    x, group = inputs(4)
    wanted = expected(posterior, (x, group), **OPTIONS)
    torch.save(module, file := io.BytesIO())
    assert b"pyro" not in file.getvalue()
    copy = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(copy(group=group, x=x.double()), wanted)
    with warnings.catch_warnings(action="ignore"):
        assert_close(torch.jit.trace(module, inputs(2), strict=False)(x, group), wanted)
    assert not module.training
    assert not list(module.parameters())
    for buffer in module.buffers():
        buffer.zero_()
    assert_close(expected(posterior, (x, group), **OPTIONS), wanted)


def test_a_posterior_that_has_seen_no_inputs_records_at_its_first_call():
    posterior, x = TWO_WEIGHTS.exact_posterior(5), torch.randn(4, 2)
    module = posterior.as_module()
    with pytest.raises(ValueError, match="example="):
        torch.export.export(module, (x,))
    assert_close(module(x[:1])["means"], posterior.predict(x[:1]).means)
    assert_close(torch.export.export(module, (x,)).module()(x), expected(posterior, (x,)))
    assert_close(posterior.as_module(example=x.numpy())(x[:2]), expected(posterior, (x[:2],)))


def test_inputs_of_another_shape_are_refused_but_a_vector_is_a_column():
    module = built("hand-written")[0].as_module(2)
    with pytest.raises(AssertionError, match=r"x must have the shape \(any, 3\)"):
        module(torch.randn(4, 6), torch.zeros(4).long())
    with pytest.raises(AssertionError, match="as many rows"):
        module(torch.randn(4, 3), torch.zeros(1).long())
    posterior, _ = by_guide(
        BNN(nn.Linear(1, 1)), lambda rows: (torch.randn(rows),), torch.randn(12)
    )
    module, x = posterior.as_module(2), torch.randn(5)
    assert_close(module(x), module(x[:, None]))


def test_keyword_inputs_and_sequences_of_any_length():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 2)

        def forward(self, ids, mask):
            steps = torch.arange(ids.shape[1])[:, None]
            return (self.table(ids) * steps * mask[..., None]).sum(1)[:, :1]

    def inputs(rows, length=4):
        return ({"ids": torch.randint(5, (rows, length)), "mask": torch.rand(rows, length) < 0.7},)

    posterior, longer = by_guide(BNN(Pooled()), inputs, torch.randn(12))[0], inputs(2, 9)
    assert_close(posterior.as_module(**OPTIONS)(*longer), expected(posterior, longer, **OPTIONS))


def test_rows_that_depend_on_each_other_are_kept_so():
    def model(x, y=None):
        smoothed = torch.eye(len(x)).cumsum(0) @ x[:, 0] + x[: len(x) - 1, 1].sum()
        return observe(weight() * smoothed, y)

    posterior, x = with_weight(model), numbers(30)
    assert_close(posterior.as_module()(*x), expected(posterior, x))


@pytest.mark.parametrize(
    "mean",
    [
        lambda x: torch.stack([row[0] for row in x]),
        lambda x: x[:, 0] / len(x) ** 0.5,
        lambda x: x[:, 0] if len(x) < 15 else x[:, 1],
    ],
)
def test_a_program_that_cannot_be_resized_says_so_and_keeps_its_rows(mean):
    posterior, x = with_weight(lambda x, y=None: observe(weight() * mean(x), y)), numbers(9)
    with pytest.warns(PyrobnnWarning, match="only the example's number of rows"):
        module = posterior.as_module()
    assert_close(module(*x), expected(posterior, x))
    with pytest.raises(AssertionError, match=r"\(9, 3\)"):
        module(*numbers(20))


def test_a_branch_on_a_value_is_refused():
    posterior = with_weight(lambda x, y=None: observe(x[:, 0] if weight() > 2 else x[:, 1], y))
    with pytest.raises(ValueError, match="branches on a tensor's value"):
        posterior.as_module()


def test_resampled_sites_are_drawn_in_each_call():
    posterior, _ = built("hand-written")
    module, given = posterior.as_module(2000, resample=["offset"]), grouped(1)
    first, second = (module(*given)["means"].log() for _ in range(2))
    assert_mean((first - second).square(), 2.0)


def test_an_argument_name_never_becomes_code():
    def model(*, y=None, **columns):
        return observe(weight() * next(iter(columns.values())), y)

    x = torch.randn(4)
    posterior = Posterior.from_samples(model, {"w": torch.ones(2)}, y=x + 1, **{"a=print(1)": x})
    module = posterior.as_module()
    assert "def forward(self, argument_0)" in module.code
    assert_close(module(x)["mean"], x)


def test_too_many_draws_are_refused_at_once():
    model = BNN(nn.Linear(1000, 1000), likelihood=likelihoods.Gaussian(1.0))
    posterior = guides.AutoMeanField(model).posterior(torch.randn(2, 1000))
    with pytest.raises(MemoryError, match="smaller num_samples"):
        posterior.as_module(10**7)
