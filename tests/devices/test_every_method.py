"""Every method on the stand-in device, with float64 and without."""

import copy
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

import pyrobnn
from pyrobnn import MCMC, SVI, evaluation, guides, kernels, likelihoods
from pyrobnn.core.devices import precise, widest
from pyrobnn.core.randomness import RandomState, global_states, seeded
from pyrobnn.likelihoods.bounds import Bounds
from tests.devices import methods, standin
from tests.devices.methods import METHODS, QUIET, X, Y
from tests.problems import TEN_WEIGHTS, TWO_WEIGHTS, assert_moments

pytestmark = [
    pytest.mark.devices,
    pytest.mark.skipif(not standin.COMPILER, reason="the stand-in device is built with g++"),
]
DEVICE = standin.NAME


@pytest.fixture(scope="module")
def children():
    """A process for each kind of device. It starts with its first task."""
    context, library = multiprocessing.get_context("spawn"), standin.built()
    found = {
        has: ProcessPoolExecutor(1, context, standin.install, (library, has))
        for has in (True, False)
    }
    yield found
    for child in found.values():
        child.shutdown()


@pytest.fixture(params=[True, False], ids=["with float64", "without float64"])
def on_device(request, children):
    """Calls a function of this module in a process that has the device."""
    return lambda *call: children[request.param].submit(afresh, *call).result()


def afresh(function, *arguments):
    torch.set_num_threads(1)
    pyro.clear_param_store()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the runs are too short to be good ones
        warnings.filterwarnings("error", ".*runs eagerly")
        return function(*arguments)


def everything_read_from(name, device, path):
    with seeded(0):
        posterior, x, y = afresh(METHODS[name], device)
    posterior.save(path)
    draws = {"num_samples": 4, "seed": 0}
    prediction = posterior.predict(x, **draws)
    conformal = evaluation.Conformal(posterior, x, y, mass=0.8, **draws)
    tensors = {"mean": prediction.mean, "density": prediction.log_prob(y)}
    tensors["loaded"] = pyrobnn.load(path, posterior.model).predict(x, **draws).mean
    if prediction.is_classification:
        tensors["sets"] = conformal.sets(x)
    else:
        tensors["interval"] = torch.stack(prediction.interval())
        tensors["conformal"] = torch.stack(conformal.interval(x))
    assert {tensor.device.type for tensor in tensors.values()} == {device}
    findings = posterior.diagnose(x, y, num_samples=8, seed=0)
    return {
        **{key: tensor.cpu() for key, tensor in tensors.items()},
        **evaluation.scores(prediction, y),
        **{found.name: float(found.value) for found in findings if found.value is not None},
    }


def agrees_with_the_cpu(name, folder):
    with standin.drawing_as_the_cpu():
        found = everything_read_from(name, DEVICE, folder / "device")
    expected = everything_read_from(name, "cpu", folder / "cpu")
    assert_close(found, expected, rtol=2e-3, atol=2e-3, equal_nan=True)
    assert found["density"].isfinite().all()


@pytest.mark.parametrize("name", METHODS)
def test_with_the_same_random_numbers_the_results_are_the_cpus(on_device, name, tmp_path):
    on_device(agrees_with_the_cpu, name, tmp_path)


def repeats(name):
    means = []
    for outside in (1, 2):
        torch.manual_seed(outside)
        before = global_states()
        with seeded(0):
            posterior, x, _ = afresh(METHODS[name], DEVICE)
        means.append(posterior.predict(x, num_samples=4, seed=0).sample(seed=0).cpu())
        assert_close(global_states(), before)
    assert_close(*means, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in methods.PARTS])
def test_a_seed_repeats_and_leaves_the_generators_alone(children, name):
    children[False].submit(afresh, repeats, name).result()


def keeps_the_rules():
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    for breach in (
        lambda: here + there,
        lambda: here[there.long()],
        lambda: torch.cat([here, there]),
        lambda: there.normal_(generator=torch.Generator()),
        lambda: here.normal_(generator=torch.Generator(DEVICE)),
        there.numpy,
        lambda: methods.Recurrent().eval().to(DEVICE)(X.to(DEVICE)).sum().backward(),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"device|generator|cuDNN"):
            breach()
    return widest(there.device), precise(there).device.type, list(RandomState().present())


def test_the_stand_in_refuses_what_a_gpu_would(children):
    found = {has: child.submit(keeps_the_rules).result() for has, child in children.items()}
    names = ["global", "standin 0"]
    assert found == {True: (torch.float64, DEVICE, names), False: (torch.float32, "cpu", names)}


def laplace_is_exact():
    posterior = pyrobnn.Laplace(TWO_WEIGHTS.model().to(DEVICE), "full").fit(
        *TWO_WEIGHTS.data, num_steps=300, learning_rate=0.1, **QUIET
    )
    x, y = TWO_WEIGHTS.data
    mean, variance = (part.cpu().flatten() for part in posterior.output_moments(x))
    assert_close(mean, x @ TWO_WEIGHTS.mean, rtol=0, atol=1e-3)
    assert_close(variance, (x @ TWO_WEIGHTS.covariance * x).sum(1))
    evidence = dist.MultivariateNormal(0 * y, x @ x.T + torch.eye(3)).log_prob(y)
    assert_close(posterior.log_evidence, float(evidence), rtol=0, atol=1e-4)


def test_laplace_finds_an_exact_posterior_and_its_evidence(on_device):
    on_device(laplace_is_exact)


def mclmc_is_right():
    kernel = kernels.MCLMC(TEN_WEIGHTS.model().to(DEVICE))
    mcmc = MCMC(kernel, 200, 200, num_chains=8, compile="graph", **QUIET).run(*TEN_WEIGHTS.data)
    draws = mcmc.get_samples(group_by_chain=True)["weight"].cpu()[:, :, 0]
    assert_moments(draws, TEN_WEIGHTS.mean, TEN_WEIGHTS.covariance, chained=True)


def test_mclmc_tunes_itself_to_an_exact_posterior_without_float64(children):
    children[False].submit(afresh, mclmc_is_right).result()


def chains_resume(kind, folder):
    def run(count, checkpoint=None):
        mcmc = MCMC(kind(methods.LINEAR(DEVICE)[0]), count, 3, checkpoint=checkpoint, **QUIET)
        return mcmc.run(X, Y).get_samples()["weight"].cpu()

    run(2, folder)
    torch.manual_seed(7)
    assert_close(run(5, folder), run(5), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind",
    [partial(kernels.NUTS, max_tree_depth=2), kernels.MCLMC, partial(kernels.SGLD, batch_size=4)],
    ids=["NUTS", "MCLMC", "SGLD"],
)
def test_a_chain_goes_on_from_its_checkpoint(on_device, kind, tmp_path):
    on_device(chains_resume, kind, tmp_path / "run")


def mean_field(model):
    return SVI(model, guides.AutoMeanField(model))


def fit_resumes(kind, path):
    def fit(**options):
        pyro.clear_param_store()
        fitter = kind(methods.DROPPING(DEVICE)[0])
        return fitter.fit(X, Y, epochs=4, batch_size=8, **options, **QUIET).losses

    def interrupt(history):
        if len(history.losses) > 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(checkpoint=path, checkpoint_seconds=0, callbacks=[interrupt])
    torch.manual_seed(7)
    epochs = []
    assert_close(fit(checkpoint=path, callbacks=[epochs.append]), fit(), rtol=0, atol=0)
    assert 0 < len(epochs) < 4


@pytest.mark.parametrize("kind", [mean_field, pyrobnn.IVON])
def test_a_fit_goes_on_from_its_checkpoint(on_device, kind, tmp_path):
    on_device(fit_resumes, kind, tmp_path / "fit")


def files_travel(path):
    for name in ("mean field", "MALA", "Laplace, full", "ordinal"):
        for home, away in ((DEVICE, "cpu"), ("cpu", DEVICE)):
            posterior = afresh(METHODS[name], home)[0]
            posterior.save(path)
            loaded = pyrobnn.load(path, copy.deepcopy(posterior.model).to(away))
            with standin.drawing_as_the_cpu():
                means = [p.predict(X, num_samples=4, seed=0).mean for p in (posterior, loaded)]
            assert [mean.device.type for mean in means] == [home, away]
            assert_close(*(mean.cpu() for mean in means))


def test_a_posterior_is_saved_on_one_device_and_loaded_on_another(on_device, tmp_path):
    on_device(files_travel, tmp_path / "posterior")


def analyses(device):
    numbers, x, y = afresh(METHODS["mixture of posteriors"], device)
    classes, _, labels = afresh(METHODS["mean field, classes"], device)
    draws = {"num_samples": 4, "seed": 0}
    found = {}
    for kind, posterior, targets in (("numbers", numbers, y), ("classes", classes, labels)):
        prediction = posterior.predict(x, **draws)
        row = evaluation.compare({kind: prediction}, x, targets)[kind]
        scaled = evaluation.temperature_scaled(posterior, x, targets, **draws)
        found[kind] = [
            {name: estimate.value for name, estimate in row.items()},
            scaled.predict(x, **draws).log_prob(targets),
            posterior.log_likelihood(x, targets, **draws),
        ]
    found["quantile"] = evaluation.Conformal(numbers, x, y, score="quantile").interval(x)
    found["adaptive"] = evaluation.Conformal(classes, x, labels, score="adaptive", **draws).sets(x)
    found["product"] = evaluation.local_product_matrix(classes, x[:1], **draws).covariance
    found["prior"] = pyrobnn.prior_predictive(numbers.model, x, **draws).stddev
    bounds = likelihoods.Censored.bounds(y.exp(), right=y > 0).to(device)
    for family in (dist.Gamma, dist.Cauchy):
        given = family(*torch.full((2, len(y)), 2.0, device=device))
        found[family.__name__] = Bounds(given).log_prob(bounds)
    return found


def analyses_agree():
    with standin.drawing_as_the_cpu(), seeded(0):
        found = analyses(DEVICE)
    with seeded(0):
        assert_close(found, analyses("cpu"), rtol=2e-3, atol=2e-3, check_device=False)


def test_the_other_analyses_give_what_they_give_on_the_cpu(on_device):
    on_device(analyses_agree)


def hand_written_lstm(device):
    with seeded(0):
        net = methods.Recurrent().eval().requires_grad_(False).to(device)

    def model(x, y):
        gain = pyro.sample("gain", dist.Normal(x.new_zeros(()), 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(net(gain * x)[:, 0], 1.0), obs=y)

    mcmc = MCMC(kernels.SGLD(model, 0.01), 3, 0, **QUIET).run(X.to(device), Y.to(device))
    assert torch.backends.cudnn.enabled
    return mcmc.get_samples()["gain"].cpu()


def lstm_agrees():
    with standin.drawing_as_the_cpu():
        assert_close(hand_written_lstm(DEVICE), hand_written_lstm("cpu"))


def test_a_recurrent_layer_in_ones_own_program_has_a_gradient_in_evaluation_mode(on_device):
    on_device(lstm_agrees)
