import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyrobnn
from pyrobnn import BNN, guides, kernels, likelihoods
from tests.problems import ONE_WEIGHT, mlp, regression_data, sites_of


def test_the_gradient_reaches_the_weights_through_the_likelihood():
    model = ONE_WEIGHT.model()
    _, potential, *_ = pyro.infer.mcmc.util.initialize_model(model, ONE_WEIGHT.data)
    ours = kernels.NUTS(model).potential_on(ONE_WEIGHT.data, {})
    for w in (0.0, 2.0):
        weight = torch.tensor([[w]], requires_grad=True)
        potential({"weight": weight}).backward()
        assert weight.grad.item() == pytest.approx(15 * w - 11)
        assert ours.value_and_gradient(weight.detach())[1].item() == pytest.approx(15 * w - 11)


@pytest.mark.parametrize(("rows", "scale"), [(100, 1), (20, 5), (7, 100 / 7)])
def test_a_batch_scales_the_likelihood_and_never_the_prior(rows, scale):
    found = sites_of(BNN(mlp(3, 2, 1), num_data=100), *regression_data(rows))
    assert found.pop("y")["scale"] == pytest.approx(scale)
    assert {site["scale"] for site in found.values()} == {1.0}


def test_prediction_takes_more_rows_than_num_data_but_training_does_not():
    model, (x, y) = BNN(mlp(3, 2, 1), num_data=5), regression_data(9)
    assert model(x).shape == (9,)
    with pytest.raises(ValueError, match="9 rows, more than num_data=5"):
        model(x, y)


def test_five_outputs_give_one_term_for_each_row():
    x, y = torch.randn(7, 10), torch.randn(7, 5)
    found = sites_of(BNN(nn.Linear(10, 5), dist.Normal(0.0, 1.0)), x, y)
    mean = x @ found["weight"]["value"].T + found["bias"]["value"]
    expected = dist.Normal(mean, found["likelihood.scale"]["value"]).log_prob(y).sum(1)
    assert found["likelihood.scale"]["value"].shape == (5,)
    torch.testing.assert_close(found["y"]["fn"].log_prob(y), expected)


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("flat_output", [True, False])
def test_a_column_of_targets_has_the_density_of_a_vector(validate, flat_output):
    net = nn.Sequential(
        nn.Linear(1, 1, bias=False), nn.Flatten(0) if flat_output else nn.Identity()
    )
    model = BNN(net, likelihood=likelihoods.Gaussian(1.0))
    x, y = ONE_WEIGHT.data
    with pyro.validation_enabled(validate):
        for target in (y, y[:, None]):
            site = sites_of(model, x, target, **{"0.weight": torch.tensor([[11 / 15]])})["y"]
            terms = site["fn"].log_prob(site["value"])
            assert terms.tolist() == pytest.approx([-0.9545, -1.0612, -0.9389], abs=1e-4)


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "float64 tensors": lambda x, y: (torch.tensor(x), torch.tensor(y)),
    "numpy": lambda x, y: (x, y),
    "integers": lambda x, y: (x.astype(np.int32), y.astype(np.uint8)),
    "column": lambda x, y: (x, y[:, None]),
    "fortran order, big-endian": lambda x, y: (np.asfortranarray(x), y.astype(">f8")),
    "reversed view": lambda x, y: (x[::-1].copy()[::-1], read_only(y.copy())),
    "pandas": lambda x, y: (pd.DataFrame(x), pd.Series(y, index=range(6, 0, -1))),
    "nullable pandas": lambda x, y: (pd.DataFrame(x).convert_dtypes(), pd.DataFrame(y)),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
}


def results(x, y):
    torch.manual_seed(0)
    model = BNN(mlp(2, 3, 1))
    guide = guides.AutoMeanField(model)
    stock = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO()).step(x, y)
    ours = pyrobnn.SVI(model, guide).fit(x, y, num_steps=2, batch_size=4, progress=False).losses
    mcmc = pyrobnn.MCMC(kernels.SGLD(model, 1e-5, 4), 2, progress=False).run(x, y)
    return stock, ours, mcmc.get_samples(), guide.posterior().predict(x, num_samples=3).log_prob(y)


@pytest.mark.parametrize("form", FORMS)
def test_data_as_people_hold_it_gives_the_same_results(form):
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 3, (6, 2)) * 1.0, generator.integers(0, 3, 6) * 1.0
    clean = results(torch.tensor(x).float(), torch.tensor(y).float())
    torch.testing.assert_close(results(*FORMS[form](x, y)), clean)


def test_a_single_feature_may_be_a_vector():
    posterior, x = ONE_WEIGHT.exact_posterior(5), ONE_WEIGHT.x
    torch.testing.assert_close(posterior.predict(x[:, 0]).means, posterior.predict(x).means)


def test_a_float64_network_computes_in_float64():
    model, (x, y) = BNN(mlp(3, 2, 1).double(), dist.Normal(0.0, 1.0)), regression_data()
    guide = guides.AutoMeanField(model)
    pyrobnn.SVI(model, guide).step(x, y)
    mcmc = pyrobnn.MCMC(kernels.NUTS(model, max_tree_depth=2), 3, progress=False).run(x, y)
    for posterior in (guide.posterior(), mcmc.posterior()):
        assert {value.dtype for value in posterior.sample(2).values()} == {torch.float64}
        assert posterior.predict(x).log_prob(y).dtype == torch.float64


def spoiled(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


BAD_DATA = {
    r"x has 1 non-finite.*\[12, 1\], is NaN": lambda x, y: (spoiled(x, (12, 1), torch.nan), y),
    r"y has 1 non-finite.*\[3\], is infinite": lambda x, y: (x, spoiled(y, 3, -torch.inf)),
    r"too large for torch.float32": lambda x, y: (x.double() * 1e300, y),
    r"20.*19": lambda x, y: (x, y[:-1]),
    r"y has shape \(\d+, 2\), but the model predicts shape": lambda x, y: (x, x[:, :2]),
    r"x has no rows": lambda x, y: (x[:0], y[:0]),
    r"input had shape x: \(\d+, 2\)": lambda x, y: (x[:, :2], y),
    r"y must be a rectangular array of numbers": lambda x, y: (x, np.array(["a"] * 20)),
    r"x has masked entries": lambda x, y: (np.ma.masked_less(x.numpy(), 0), y),
}
ENTRY_POINTS = {
    "model": lambda m, x, y: poutine.trace(m)(x, y),
    "step": lambda m, x, y: pyrobnn.SVI(m, guides.AutoMeanField(m)).step(x, y),
    "fit": lambda m, x, y: pyrobnn.SVI(m, guides.AutoMeanField(m)).fit(x, y, batch_size=4),
    "NUTS": lambda m, x, y: pyrobnn.MCMC(kernels.NUTS(m), 1).run(x, y),
    "SGLD": lambda m, x, y: pyrobnn.MCMC(kernels.SGLD(m, batch_size=4), 1).run(x, y),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_refused_with_its_cause(entry, message):
    with pytest.raises((ValueError, RuntimeError), match=f"(?s){message}"):
        ENTRY_POINTS[entry](BNN(mlp(3, 2, 1)), *BAD_DATA[message](*regression_data()))


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("label", [3, -1, 0.5])
def test_a_label_out_of_range_is_refused_wherever_it_is(entry, label):
    x, y = torch.randn(20, 3), spoiled(torch.zeros(20), 17, label)
    with pytest.raises(ValueError, match=rf"has {label}.*range 0 to 2"):
        ENTRY_POINTS[entry](BNN(mlp(3, 3), likelihood=likelihoods.Categorical()), x, y)


@pytest.mark.parametrize(("x_scale", "y_scale"), [(100, 1), (1, 100), (1, 1e-4)])
def test_data_far_from_unit_scale_are_warned_of_once(x_scale, y_scale):
    model, (x, y) = poutine.trace(BNN(mlp(3, 2, 1))), regression_data()
    with pytest.warns(pyrobnn.PyrobnnWarning, match="Standardise") as warnings:
        model(x * x_scale, y * y_scale), model(x * x_scale, y * y_scale)
    assert len(warnings) == 1


@pytest.mark.parametrize("method", ["SVI", "NUTS", "stock loss"])
def test_a_hand_written_model_may_not_broadcast_rows_against_rows(method):
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)

    guide = pyro.infer.autoguide.AutoNormal(model)
    run = {
        "SVI": pyrobnn.SVI(model, guide).step,
        "stock loss": pyrobnn.SVI(model, guide, loss=pyro.infer.Trace_ELBO(1, 2)).step,
        "NUTS": pyrobnn.MCMC(kernels.NUTS(model), 1).run,
    }[method]
    with pytest.raises(ValueError, match=r"shape \(3,\), but its distribution has shape \(3, 1\)"):
        run(*ONE_WEIGHT.data)


@pytest.mark.parametrize("shape", [(4, 1), (1, 2)])
def test_observations_are_not_stretched_over_rows_or_outputs(shape):
    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("data", 4):
            pyro.sample("y", dist.Normal(w, 1.0).to_event(1), obs=y)

    with pytest.raises(ValueError, match=r"distribution has shape \(4, 2\)"):
        pyrobnn.SVI(model, guides.AutoMeanField(model)).step(torch.zeros(shape))


def test_as_many_particles_as_rows_are_no_mismatch():
    model, loss = ONE_WEIGHT.model(), pyro.infer.Trace_ELBO(3, vectorize_particles=True)
    svi = pyrobnn.SVI(model, ONE_WEIGHT.exact_guide, loss=loss)
    assert svi.step(*ONE_WEIGHT.data) == pytest.approx(4.5775, abs=1e-4)
