"""Repeated requests, from one thread and from many."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.testing import assert_close

import pyrobnn
from pyrobnn import MCMC, SVI, Posterior, PyrobnnWarning, guides, kernels
from pyrobnn.core.threads import FairLock, exclusive
from pyrobnn.engine import program
from pyrobnn.posterior import warm
from tests.problems import TWO_WEIGHTS, assert_moments, regression_data
from tests.serving.posteriors import BUILDERS, built, regression

pytestmark = pytest.mark.slow

PATIENCE = 120  # seconds, before a test takes a wait for a deadlock


def fresh(name):
    posterior, inputs = built(name)
    if isinstance(posterior, pyrobnn.Mixture):
        return pyrobnn.Mixture([fresh("mcmc")[0], fresh("laplace")[0]], [1, 3]), inputs
    return type(posterior)(posterior.model, posterior._contents), inputs


@pytest.mark.parametrize("name", BUILDERS)
def test_from_the_third_request_pyro_is_not_run_and_nothing_changes(name, monkeypatch):
    posterior, inputs = fresh(name)
    requests = [(inputs(1), seed) for seed in (0, 0, 0, 5, None)]

    def answers(chosen, **options):
        torch.manual_seed(1)
        found = [posterior.predict(*x, seed=s, num_samples=6, **options) for x, s in chosen]
        return [(prediction.means, prediction.variance) for prediction in found]

    wanted = answers(requests, compile=False)
    assert_close(answers(requests[:2]), wanted[:2])
    monkeypatch.setattr(pyro.poutine.runtime, "default_process_message", None)
    assert_close(answers(requests[2:]), wanted[2:])


def test_repeated_requests_without_a_seed_get_new_draws():
    posterior = pyrobnn.Laplace(TWO_WEIGHTS.model(), "full").fit(*TWO_WEIGHTS.data, progress=False)
    draws = torch.cat([posterior.predict(torch.eye(2), num_samples=1).means for _ in range(1500)])
    assert_moments(draws, posterior.mean["weight"][0], TWO_WEIGHTS.covariance)


def test_a_service_never_compiles(monkeypatch):
    for backend in ("c_backend", "inductor_backend"):
        monkeypatch.setattr(program, backend, lambda *_: pytest.fail("compiled"))
    posterior, x = TWO_WEIGHTS.exact_posterior(4000), torch.randn(1, 2)
    wanted = posterior.predict(x).mean
    assert_close(posterior.predict(x, chunk_size=1).mean, wanted)
    for _ in range(3000):
        found = posterior.predict(x, num_samples=1)
    assert found.num_samples == 1


def test_a_recorded_request_still_sees_bad_input_handlers_and_changed_values():
    settings = {"shift": 0.0}

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(w * x + settings["shift"], 1.0), obs=y)

    posterior, x = Posterior.from_samples(model, {"w": torch.tensor([1.0, 3.0])}), torch.ones(1)
    assert [posterior.predict(x).mean.item() for _ in range(3)] == [2, 2, 2]
    with pytest.raises(ValueError, match="NaN"):
        posterior.predict(x * torch.nan)
    with poutine.do(data={"w": torch.tensor(7.0)}):
        assert posterior.predict(x).mean.item() == 7
    settings["shift"] = 1.0
    assert [posterior.predict(x).mean.item() for _ in range(3)] == [3, 3, 3]


def test_an_audit_finds_a_value_that_the_watch_cannot_reach(monkeypatch):
    monkeypatch.setattr(warm, "_CALLS_BETWEEN_AUDITS", 3)
    hidden = threading.local()
    hidden.shift = 0.0

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(w * x + hidden.shift, 1.0), obs=y)

    posterior, x = Posterior.from_samples(model, {"w": torch.ones(2)}), torch.ones(1)
    assert [posterior.predict(x).mean.item() for _ in range(4)] == [1] * 4
    hidden.shift = 1.0
    with pytest.warns(PyrobnnWarning, match="out of the engine's sight"):
        assert [posterior.predict(x).mean.item() for _ in range(4)] == [2] * 4


@pytest.mark.parametrize("mode", ["auto", False])
@pytest.mark.parametrize("name", ["mean-field", "laplace", "hand-written", "weighted"])
def test_four_threads_get_what_one_gets(name, mode):
    posterior, inputs = fresh(name)
    requests = [(inputs(1 + number % 2), number % 3) for number in range(64)]

    def answer(request, posterior=posterior, mode=mode):
        prediction = posterior.predict(*request[0], seed=request[1], num_samples=6, compile=mode)
        return prediction.means, prediction.interval()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(answer, requests))
    alone = fresh(name)[0]
    assert_close(found, [answer(request, alone, "auto") for request in requests])
    assert not poutine.runtime.am_i_wrapped()


def by_steps(model, x, y):
    svi = SVI(model, guides.AutoMeanField(model), compile=False)
    for _ in range(60):
        svi.step(x, y)


FITS = {
    "steps": by_steps,
    "svi": lambda model, x, y: (
        SVI(model, guides.AutoMeanField(model), compile="graph")
        .fit(x, y, num_steps=600, batch_size=7, seed=0, progress=False)
        .losses
    ),
    "mcmc": lambda model, x, y: (
        MCMC(kernels.MALA(model), 40, 100, seed=0, compile="graph", progress=False).fit(x, y).mean
    ),
    "laplace": lambda model, x, y: (
        pyrobnn.Laplace(model, compile=False).fit(x, y, num_steps=100, seed=0, progress=False).mean
    ),
}


@pytest.mark.parametrize("fit", FITS)
def test_predictions_and_a_fit_of_the_same_model_leave_each_other_alone(fit):
    (posterior, inputs), (x, y) = fresh("laplace"), regression_data()
    requests, alone = [inputs(rows) for rows in range(1, 9)], FITS[fit](posterior.model, x, y)
    wanted = [
        posterior.predict(*own, seed=0, num_samples=4, compile=False).means for own in requests
    ]

    def serve(fitting):
        served = 0
        while not fitting.done():
            own = served % len(requests)
            assert_close(
                posterior.predict(*requests[own], seed=0, num_samples=4).means, wanted[own]
            )
            assert posterior.predict(*requests[own], num_samples=4).mean.isfinite().all()
            served += 1
        return served

    with ThreadPoolExecutor(3) as pool:
        fitting = pool.submit(FITS[fit], posterior.model, x, y)
        assert sum(pool.map(serve, [fitting] * 2)) > 2
        assert_close(fitting.result(), alone)


def test_a_callback_may_wait_for_a_prediction_in_another_thread():
    (posterior, inputs), means = fresh("mean-field"), []
    x = inputs(1)
    with ThreadPoolExecutor(1) as pool:

        def callback(history):
            means.append(pool.submit(posterior.predict, *x).result(PATIENCE).mean.item())

        model = regression()
        mcmc = MCMC(kernels.MALA(model, 1e-3), 4, 0, callbacks=[callback], seed=0, progress=False)
        mcmc.run(*regression_data())
    assert len(set(means)) == 4  # each with draws of its own


def test_a_recorded_request_waits_for_no_one_and_ignores_their_handlers():
    posterior, inputs = fresh("laplace")
    x = inputs(1)
    wanted = [posterior.predict(*x, seed=0).mean for _ in range(2)][-1]
    with ThreadPoolExecutor(1) as pool, exclusive, poutine.trace() as tracer:
        assert_close(pool.submit(posterior.predict, *x, seed=0).result(PATIENCE).mean, wanted)
    assert not tracer.trace.nodes


def test_ctrl_c_while_the_lock_is_lent_leaves_it_sound(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    lock, taken = FairLock(), threading.Event()

    def borrow():
        with lock:
            taken.set()
            while not lock.is_wanted:
                time.sleep(0.001)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

    def lend(pool):
        with lock, lock, lock.lent():
            pool.submit(borrow)
            taken.wait(PATIENCE)

    def is_free():
        with lock.if_free() as found:
            return found

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            lend(pool)
        assert pool.submit(is_free).result(PATIENCE)


def test_a_refit_leaves_nothing_behind():
    def refit():
        model, (x, y) = regression(), regression_data()
        mcmc = MCMC(kernels.MCLMC(model), 2, 3, compile="graph", progress=False)
        posterior = pyrobnn.Mixture(
            [mcmc.fit(x, y), SVI(model, guides.AutoMeanField(model)).posterior(x, y)]
        )
        for _ in range(3):
            posterior.predict(x)
        return weakref.ref(model)

    def tensors():
        gc.collect()
        return sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())

    counts = [(refit(), tensors()) for _ in range(4)]
    assert counts[-1][1] == counts[1][1]
    assert [model() for model, _ in counts] == [None] * 4
