"""Every layer under every family of methods equals a plain twin, or is refused by name.

A new family needs one function in `CHECKS`, and a new layer one entry in the catalogue.
"""

import re
import warnings

import pyro
import pytest
import torch
from torch import nn

import pyrobnn
from pyrobnn import BNN, MCMC, SVI, Posterior, PyrobnnWarning, guides, kernels, likelihoods, priors
from pyrobnn.natural_gradient import diagonal
from tests.layers.catalogue import CASES, FAMILIES, ROWS

pytestmark = pytest.mark.programs

TINY = 1e-9  # a guide's scale, at which a step is that of a plain network
# These say that something is slower or noisier, and not that it is wrong.
HARMLESS = "runs eagerly|cannot reach|pseudo inputs|is diagonal|depends on its batch"


class Problem:
    def __init__(self, case):
        self.case, (self.net, self.x) = case, case.build()
        self.y = torch.randn(ROWS, 2, dtype=torch.float64)
        self.start = {name: p.detach().clone() for name, p in self.net.named_parameters()}
        self.is_fixed = "FractionalMaxPool" not in str(self.net)

    def model(self):
        return BNN(self.net, priors.Normal(1.0), likelihoods.Gaussian(1.0))

    def draws(self, count):
        return {n: v + 0.2 * torch.randn(count, *v.shape).to(v) for n, v in self.start.items()}

    def twin(self, weights=None, is_training=False):
        with torch.random.fork_rng():
            twin = self.case.build(as_twin=True)[0]
        with torch.no_grad():
            for name, parameter in twin.named_parameters():
                parameter.copy_((weights or self.start)[name])
        return twin if is_training else twin.eval()

    def loss(self, twin):
        return sum(part.square().sum() for part in (twin(self.x) - self.y, *twin.parameters())) / 2

    def check_predictions(self, posterior, twins):
        expected = torch.stack([twin.eval()(self.x) for twin in twins]).detach()
        same(posterior.predict(self.x, num_samples=len(twins)).means, expected)


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def member(draws, index):
    return {name: value[index] for name, value in draws.items()}


def gradient(total, twin, **options):
    slopes = torch.autograd.grad(total, [*twin.parameters()], materialize_grads=True, **options)
    return dict(zip(dict(twin.named_parameters()), slopes, strict=True))


def flat(named):
    return torch.cat([value.flatten() for value in named.values()])


def check_kernels(problem, folder):
    model, draws = problem.model(), problem.draws(2)
    potential = kernels.NUTS(model).potential_on((problem.x, problem.y), {})
    twins = [problem.twin(member(draws, chain)) for chain in range(2)]
    values, slopes = potential.value_and_gradient(potential.layout.flatten(draws))
    losses = [problem.loss(twin) for twin in twins]
    same(values.diff()[0], (losses[1] - losses[0]).detach())
    same(slopes, torch.stack([flat(gradient(*pair)) for pair in zip(losses, twins, strict=True)]))
    runs = [
        MCMC(
            kernels.SGLD(model, 1e-3),
            3,
            0,
            num_chains=2,
            init=draws,
            seed=0,
            compile=mode,
            progress=False,
        )
        .run(problem.x, problem.y)
        .get_samples()
        for mode in ("graph", False)
    ]
    same(*runs)
    Posterior.from_samples(model, draws).save(folder / "posterior")
    problem.check_predictions(pyrobnn.load(folder / "posterior", problem.model()), twins)


def check_guides(problem, folder):
    twin = problem.twin(is_training=True)
    optimiser = torch.optim.SGD(twin.parameters(), 1e-3)
    for _ in range(3):
        optimiser.zero_grad()
        problem.loss(twin).backward()
        optimiser.step()
    for kind, estimator in (
        (guides.AutoMeanField, "weights"),
        (guides.AutoMeanField, "flipout"),
        (guides.AutoMatrixNormal, "local"),
    ):
        model = problem.model()
        guide = kind(model, estimator=estimator, init_scale=TINY)
        svi = SVI(
            model, guide, pyro.optim.SGD({"lr": 1e-3}), compile=estimator == "weights" and "graph"
        )
        losses = [svi.step(problem.x, problem.y) for _ in range(3)]
        assert torch.tensor(losses).isfinite().all()
        if problem.is_fixed:
            same(guide.median(), {name: p.detach() for name, p in twin.named_parameters()})
            problem.check_predictions(guide.posterior(), [twin, twin])
    if problem.is_fixed:
        check_global_inducing(problem)


def check_global_inducing(problem):
    """At a tiny scale every draw is the network itself, whichever layers pseudo inputs reach."""
    model = problem.model()
    guide = guides.AutoGlobalInducing(model, 3, init_scale=TINY)
    posterior = guide.posterior(problem.x, problem.y, num_samples=2)
    problem.check_predictions(posterior, [problem.twin()] * 2)
    assert torch.tensor(SVI(model, guide).step(problem.x, problem.y)).isfinite()


def check_natural_gradients(problem, folder):
    """The gradient, and the squares of each row's own where VOGN claims to have them."""
    twin, seen = problem.twin(is_training=True), {}
    original = diagonal.diagonal_updates

    def spy(stepper, statistics, *settings):
        squares = {name: value for (kind, name), value in statistics.items() if kind == "squares"}
        seen.update(
            squares=squares, slopes={n: statistics["data", f"loc.{n}"] for n in problem.start}
        )
        return original(stepper, statistics, *settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagonal, "diagonal_updates", spy)
        pyrobnn.VOGN(problem.model(), init_scale=TINY).step(problem.x, problem.y)
    losses = (twin(problem.x) - problem.y).square().sum(1) / 2
    by_row = [gradient(loss, twin, retain_graph=True) for loss in losses]
    mixes_rows = any("BatchNorm" in type(layer).__name__ for layer in twin.modules())
    if problem.is_fixed:
        same(seen["slopes"], {name: sum(row[name] for row in by_row) for name in problem.start})
        for name in ["2.weight"] if mixes_rows else seen["squares"]:
            same(seen["squares"][name], sum(row[name].square() for row in by_row))
    for kind in (pyrobnn.IVON, pyrobnn.NoisyKFAC):
        runs = []
        for mode in ("graph", False):
            torch.manual_seed(0)
            stepper = kind(problem.model(), compile=mode)
            runs.append(torch.tensor([stepper.step(problem.x, problem.y) for _ in range(3)]))
        same(*runs)


def check_ensembles(problem, folder):
    draws = problem.draws(2)
    ensemble = pyrobnn.Ensemble(problem.model(), 2, init=draws, compile="graph")
    posterior = ensemble.fit(problem.x, problem.y, num_steps=3, progress=False)
    twins, losses = [problem.twin(member(draws, i), is_training=True) for i in range(2)], []
    for twin in twins:
        optimiser = torch.optim.Adam(twin.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 3)
        for step in range(1, 4):
            optimiser.param_groups[0]["eps"] = (
                1e-9 / (1 - 0.999**step) ** 0.5
            )  # ours is uncorrected
            optimiser.zero_grad()
            losses.append(problem.loss(twin))
            losses[-1].backward()
            optimiser.step()
            schedule.step()
    if problem.is_fixed:
        same(ensemble.losses.diff(dim=0), torch.stack(losses).detach().reshape(2, 3).T.diff(dim=0))
        problem.check_predictions(posterior, twins)


def check_laplace(problem, folder):
    twin, options = problem.twin(), {"num_steps": 0, "progress": False}
    outputs = twin(problem.x).flatten()
    jacobian = torch.stack([flat(gradient(output, twin, retain_graph=True)) for output in outputs])
    precision = jacobian.T @ jacobian + torch.eye(jacobian.shape[1])
    posterior = pyrobnn.Laplace(problem.model(), "full").fit(problem.x, problem.y, **options)
    by_row = jacobian.unflatten(0, (ROWS, 2))
    same(posterior.output_moments(problem.x)[1], by_row @ precision.inverse() @ by_row.mT)
    same(flat(posterior.stddev), precision.inverse().diagonal().sqrt())
    draws = posterior.sample(3, seed=0)
    steps = torch.stack([flat(member(draws, i)) for i in range(3)]) - flat(problem.start)
    linearised = outputs.detach() + steps @ jacobian.T
    same(posterior.predict(problem.x, num_samples=3, seed=0).means.flatten(1), linearised)
    factored = pyrobnn.Laplace(problem.model()).fit(problem.x, problem.y, **options)
    same(factored.output_moments(problem.x)[0].flatten(), outputs.detach())


CHECKS = dict(
    zip(
        FAMILIES,
        (check_kernels, check_guides, check_natural_gradients, check_ensembles, check_laplace),
        strict=True,
    )
)


@pytest.mark.parametrize("family", CHECKS)
@pytest.mark.parametrize("name", CASES)
def test_a_layer_gives_what_its_plain_twin_gives(name, family, tmp_path):
    case, problem = CASES[name], Problem(CASES[name])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*({HARMLESS})", PyrobnnWarning)
        if family in case.refused:
            with pytest.raises(
                (ValueError, NotImplementedError, PyrobnnWarning), match=case.refused[family]
            ):
                CHECKS[family](problem, tmp_path)
        elif family in case.warned:
            with pytest.warns(PyrobnnWarning, match=f"{case.warned[family]}|{HARMLESS}") as found:
                CHECKS[family](problem, tmp_path)
            assert any(case.warned[family] in str(warning.message) for warning in found)
        else:
            CHECKS[family](problem, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_a_layer_becomes_a_module_for_any_number_of_rows(name):
    problem = Problem(CASES[name])
    if not problem.is_fixed or "kernels" in problem.case.refused:
        pytest.skip("it has no fixed function")
    if cause := {"cross-map norm": "writes into", "packed sequences": "tensor's value"}.get(name):
        with pytest.raises(ValueError, match=cause):
            Posterior.from_samples(problem.model(), problem.draws(2)).as_module(example=problem.x)
        return
    draws, x = problem.draws(2), problem.x[torch.arange(ROWS + 2) % ROWS]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*({HARMLESS})", PyrobnnWarning)
        module = Posterior.from_samples(problem.model(), draws).as_module(example=problem.x)
    twins = [problem.twin(member(draws, index)) for index in range(2)]
    same(module(x)["means"], torch.stack([twin(x) for twin in twins]).detach())


def test_the_catalogue_has_every_layer_that_torch_exports():
    used = {type(layer).__name__ for case in CASES.values() for layer in case.build()[0].modules()}
    # A lazy layer becomes its plain form; losses and base classes are no layers of a network.
    others = "Lazy.*|.*Loss.*|.*Base|Module|Container|LinearCrossEntropyOptions"
    assert [n for n in nn.modules.__all__ if n not in used and not re.fullmatch(others, n)] == []
