import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

from pyrobnn import BNN, priors
from pyrobnn.evaluation import analyse_weights
from tests.problems import sites_of


def drawn_from(prior, net, x):
    found = sites_of(BNN(net, prior, lambda out: dist.Normal(out, 1.0)), x)
    net.load_state_dict({name: found[name]["value"] for name in net.state_dict()})
    return net


@pytest.mark.parametrize(
    ("prior", "family"),
    [
        (priors.Normal(0.3), "normal"),
        (priors.Laplace(0.3), "laplace"),
        (priors.StudentT(4, 0.3), "student_t"),
    ],
)
def test_the_family_is_recognised_and_fitted_as_scipy_fits_it(prior, family):
    nets = [drawn_from(prior, nn.Linear(100, 50), torch.ones(1, 100)) for _ in range(2)]
    analysis = analyse_weights(nets)
    fit, values = (
        analysis["weight"],
        np.concatenate([n.weight.detach().double() for n in nets], None),
    )
    assert (list(analysis), fit.family) == (["weight"], family)
    law = {"normal": stats.norm, "laplace": stats.laplace, "student_t": stats.t}[family]
    found = law.fit(values, floc=0)
    assert fit.priors[family].scale == pytest.approx(found[-1], rel=1e-3)
    assert fit.log_likelihood[family] == pytest.approx(law.logpdf(values, *found).mean(), abs=1e-6)
    assert fit.df == pytest.approx(found[0], rel=1e-2) if family == "student_t" else fit.df > 2
    fitted, own = fit.quantiles(family)
    gaps = law.cdf(fitted, *found) - law.cdf(own, *found)
    assert np.abs(gaps).max() < stats.kstwo.isf(1e-4, len(values))
    assert (own[0], own[-1]) == (values.min(), values.max())


def test_the_fitted_prior_gives_the_weights_the_density_that_was_reported():
    net = nn.Sequential(nn.Conv2d(30, 40, 3), nn.Flatten(), nn.Linear(40, 20))
    x = torch.ones(1, 30, 3, 3)
    given = {"0.*": priors.CorrelatedFilters(1.0, 0.2), "2.*": priors.StudentT(3)}
    analysis = analyse_weights(drawn_from(given, net, x))
    filters = analysis["0.weight"]
    assert [fit.family for fit in analysis.values()] == ["correlated", "student_t"]
    error = 4 / 1200**0.5  # of a correlation between two pixels of 1,200 filters
    assert filters.correlation[4, [1, 0]].tolist() == pytest.approx([0.3679, 0.2431], abs=error)
    assert filters.lengthscale == pytest.approx(1.0, abs=error)
    for family in (None, "laplace"):
        model = BNN(net, analysis.prior(family), lambda out: dist.Normal(out, 1.0))
        for name, fit in analysis.items():
            density = sites_of(model, x)[name]["fn"].log_prob(net.get_parameter(name).detach())
            expected = fit.log_likelihood[family or fit.family]
            assert density / fit.values.numel() == pytest.approx(expected, abs=1e-4)
    assert "correlated" in repr(analysis).splitlines()[1]
    (panel,) = analysis.plot_correlation().axes
    assert panel.lines[0].get_ydata().max() == pytest.approx(1)
    assert analysis.plot_qq().axes[1].lines[0].get_ydata().max() == net[2].weight.max()


def test_what_cannot_be_fitted_is_named():
    pruned, broken = nn.Linear(4, 4), nn.Linear(4, 4)
    pruned.weight.data[:2], broken.weight.data[0, 0] = 0, torch.nan
    for given, message in [
        (pruned, "50% of 'weight' is exactly zero"),
        (broken, "weight has 1 non-finite"),
        (pruned.state_dict(), "load a state dict"),
        (BNN(nn.Linear(4, 4)), "starting values"),
        ([nn.Linear(4, 4), nn.Linear(4, 5)], "one architecture"),
        (nn.Linear(2, 1), "no weight matrix"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            analyse_weights(given)


@pytest.mark.parametrize(
    ("kind", "family"), [(priors.Logistic, "logistic"), (priors.Cauchy, "cauchy")]
)
def test_the_other_variational_families_recover_their_scale(kind, family):
    x = torch.ones(1, 100)
    net = drawn_from(kind(0.3), nn.Linear(100, 50), x)
    analysis = analyse_weights(net)
    prior = sites_of(BNN(net, analysis.prior(family)), x)["weight"]["fn"]
    # A Cauchy scale, the noisier of the two, has the relative standard error √(2 / count).
    assert float(prior.base_dist.scale[0, 0]) == pytest.approx(0.3, rel=4 * (2 / 5000) ** 0.5)
    density = float(prior.log_prob(net.weight.detach())) / 5000
    assert analysis["weight"].log_likelihood[family] == pytest.approx(density, abs=1e-4)
