"""Every fitter takes the same options, and they mean the same."""

import pickle
import shutil
from functools import partial
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import BNN, MCMC, SVI, History, Posterior, guides, kernels, meta, models, selection
from tests.problems import TWO_WEIGHTS, assert_moments

pytestmark = pytest.mark.slow

X = (torch.arange(36.0).reshape(12, 3) * 1.7).sin()
Y = X[:, 0] - X[:, 1] * X[:, 2]
BATCHED = {"epochs": 6, "batch_size": 5}


def network(*middle):
    return BNN(nn.Sequential(nn.Linear(3, 3), *middle, nn.ReLU(), nn.Linear(3, 1)))


def stateful():
    """With learned parameters, running statistics, and noise of its own."""
    layers = nn.Linear(3, 3, False), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 1)
    return BNN(nn.Sequential(*layers), only="3.*")


def guided(model):
    return SVI(model, guides.AutoMeanField(model))


def swag(model):
    return pyrobnn.SWAG(model, 2, num_iterates=4, collect_every=2, num_samples=8)


# How to build each, and the length of its fit.
FITTERS = {
    "SVI": (lambda: guided(stateful()), BATCHED),
    "IVON": (lambda: pyrobnn.IVON(network()), BATCHED),
    "VOGN": (lambda: pyrobnn.VOGN(network()), BATCHED),
    "NoisyKFAC": (lambda: pyrobnn.NoisyKFAC(network()), BATCHED),
    "MCMC": (lambda: MCMC(kernels.SGLD(network(), 1e-4), 6, 4, num_chains=2, thinning=2), {}),
    "MILE": (lambda: pyrobnn.MILE(network(), 6, 9, num_chains=2, thinning=2, init=None), {}),
    "Ensemble": (lambda: pyrobnn.Ensemble(stateful(), 8, bootstrap=True), BATCHED),
    "Ensemble, repulsive": (lambda: pyrobnn.Ensemble(network(), 8, repulsion="svgd"), BATCHED),
    "SWAG": (lambda: swag(stateful()), BATCHED),
    "Laplace": (lambda: pyrobnn.Laplace(network(), "full"), BATCHED),
    "PBP": (lambda: pyrobnn.PBP(network()), {"epochs": 6}),
}
WITHOUT_LOADER = ("MILE", "Ensemble")  # one needs exact gradients, and the other resamples
every_fitter = pytest.mark.parametrize("name", FITTERS)


def fitted(name, *data, start=0, **options):
    pyro.clear_param_store()
    torch.manual_seed(start)
    build, length = FITTERS[name]
    fitter = build()
    length = {"epochs": 6} if data and length else length
    result = fitter.fit(*(data or (X, Y)), **{"seed": 1, "progress": False, **length, **options})
    assert isinstance(result, History if isinstance(fitter, SVI) else Posterior)
    return fitter


def predictions(fitter):
    return fitter.posterior().predict(X, num_samples=8, seed=0).means


def stop_after(epochs):
    return lambda history: len(history.epoch_losses) >= epochs


def test_no_fitter_is_left_out():
    exported = {n for n in pyrobnn.__all__ if hasattr(getattr(pyrobnn, n), "fit")}
    assert exported == {name.partition(",")[0] for name in FITTERS}


@every_fitter
def test_a_seed_repeats_and_watching_changes_nothing(name):
    seen, plain = [], fitted(name)
    state = torch.get_rng_state()
    watched = fitted(name, callbacks=[lambda history: seen.append(len(history.epoch_losses))])
    assert state.equal(torch.get_rng_state())
    assert seen == [1, 2, 3, 4, 5, 6]
    assert predictions(watched).equal(predictions(plain))
    assert not predictions(fitted(name, seed=2)).equal(predictions(plain))


@every_fitter
def test_a_callback_stops_the_run_and_a_posterior_is_left(name):
    seen = []
    fitter = fitted(name, callbacks=[seen.append, stop_after(4)])
    assert (len(seen), seen[-1].stopped_early) == (4, True)
    assert torch.tensor(seen[-1].losses).isfinite().all()
    assert predictions(fitter).isfinite().all()


@pytest.mark.parametrize("data", ["arrays", "loader"])
@every_fitter
def test_a_killed_run_resumes_to_the_end_of_an_unbroken_one(name, data, tmp_path):
    if data == "loader" and name in WITHOUT_LOADER:
        with pytest.raises(ValueError, match="not a DataLoader"):
            fitted(name, DataLoader(TensorDataset(X, Y), 4, True))
        return
    given = [DataLoader(TensorDataset(X, Y), 4, True)] if data == "loader" else []
    saving, seen = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}, []

    def die(history):
        if len(history.epoch_losses) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fitted(name, *given, callbacks=[die], **saving)
    watch = [lambda history: seen.append(len(history.epoch_losses))]
    for start in (5, 6):  # from other weights; and then from the finished run
        resumed = fitted(name, *given, start=start, callbacks=watch, **saving)
        torch.testing.assert_close(predictions(resumed), predictions(fitted(name, *given)))
    assert seen == [4, 5, 6]


def test_swag_resumes_among_its_iterates(tmp_path, monkeypatch):
    copies, write = [], pyrobnn.run.checkpoint.Checkpoint.write

    def write_and_copy(checkpoint, run):
        write(checkpoint, run)
        copies.append(shutil.copytree(checkpoint.folder, tmp_path / f"copy {len(copies)}"))

    def fit(folder):
        fitter = pyrobnn.SWAG(network(), 3, num_iterates=10, collect_every=9)
        fitter.fit(X, Y, num_steps=5, progress=False, checkpoint=folder, checkpoint_seconds=0)
        return fitter

    with monkeypatch.context() as patch:
        patch.setattr(pyrobnn.run.checkpoint.Checkpoint, "write", write_and_copy)
        whole = fit(tmp_path / "run")
    resumed = fit(copies[-3])
    assert predictions(resumed).equal(predictions(whole))
    assert (resumed.used_rate, resumed.losses.shape) == (whole.used_rate, (95, 1))


@every_fitter
def test_a_checkpoint_of_other_data_is_refused(name, tmp_path):
    build, length = FITTERS[name]
    build().fit(X, Y, checkpoint=tmp_path / "run", progress=False, **length)
    with pytest.raises(ValueError, match="holds another run: the data's checksum"):
        build().fit(X, -Y, checkpoint=tmp_path / "run", progress=False, **length)


@pytest.mark.parametrize("name", ["MCMC", "SWAG", "PBP"])
def test_checkpoints_of_format_version_2_open_and_go_on(name, tmp_path):
    """Each was stopped after three epochs."""
    files = Path(__file__).parents[1] / "files" / "checkpoints-v2"
    resumed = fitted(name, start=5, checkpoint=shutil.copytree(files / name, tmp_path / name))
    torch.testing.assert_close(predictions(resumed), predictions(fitted(name)), atol=1e-3, rtol=0)


@every_fitter
def test_compile_chooses_the_route_and_not_the_result(name):
    recorded, eager = fitted(name, compile="graph"), fitted(name, compile=False)
    assert (recorded.route, eager.route) == ("graph", "eager")
    torch.testing.assert_close(predictions(recorded), predictions(eager), atol=1e-3, rtol=1e-3)


@every_fitter
def test_progress_is_shown_only_if_asked_for(name, capsys):
    fitted(name)
    assert capsys.readouterr().err == ""
    fitted(name, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["SVI", "VOGN", "NoisyKFAC", "Ensemble", "PBP"])
def test_patience_returns_to_the_epoch_with_the_best_validation_loss(name):
    seen = []
    fitter = fitted(name, epochs=60, validation=(X, -Y), patience=2, callbacks=[seen.append])
    history = seen[-1]
    assert history.stopped_early
    assert len(history.validation_losses) == history.best_epoch + 3
    best = fitted(name, epochs=60, callbacks=[stop_after(history.best_epoch + 1)])
    assert history.validation_losses[history.best_epoch] == min(history.validation_losses)
    torch.testing.assert_close(predictions(fitter), predictions(best), atol=1e-4, rtol=0)


def test_an_ensembles_validation_loss_is_minus_the_log_density_of_its_mixture():
    fitter = fitted("Ensemble", validation=(X[:5], Y[:5]))
    expected = -fitter.posterior().predict(X[:5]).log_prob(Y[:5]).mean()
    assert fitter.history.validation_losses[-1] == pytest.approx(float(expected), rel=1e-5)


def test_a_sampler_that_a_callback_stopped_can_look_at_its_draws_and_be_extended():
    def run(*callbacks):
        torch.manual_seed(0)
        mcmc = MCMC(kernels.NUTS(TWO_WEIGHTS.model()), 9, 20, num_chains=2, seed=0, progress=False)
        return mcmc.run(*TWO_WEIGHTS.data, callbacks=[partial(c, mcmc) for c in callbacks])

    seen = []
    stopped = run(lambda mcmc, h: seen.append(h) or len(mcmc.get_samples()["weight"]) == 8)
    assert seen[-1].losses == pytest.approx((-stopped.sample_stats()["lp"].mean(0)).tolist())
    assert stopped.extend(5).get_samples()["weight"].equal(run().get_samples()["weight"])


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        ("callback", "'callbacks'"),
        ("checkpoint_secs", "'checkpoint_seconds'"),
        ("verbose", "'progress'"),
        ("sample_weights", "'sample_weight'"),
        ("zzz", "They take .*seed"),
    ],
)
@every_fitter
def test_an_unknown_keyword_gets_the_nearest_name(name, wrong, advice):
    with pytest.raises(TypeError, match=f"{wrong}.*{advice}"):
        FITTERS[name][0]().fit(X, Y, **{wrong: 1})


def test_an_argument_of_the_constructor_is_sent_there():
    with pytest.raises(TypeError, match=r"'optim', which goes to SVI\(\.\.\.\)"):
        guided(network()).fit(X, Y, learning_rate=0.1)
    with pytest.raises(TypeError, match=r"'num_chains', which goes to MCMC"):
        MCMC(kernels.NUTS(network()), 5).run(X, Y, num_chains=2)


def test_an_option_yields_to_an_argument_of_the_model(tmp_path):
    def model(y, seed=None, checkpoint=None, compile=None):
        given.add((checkpoint, compile))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    for fit in (
        partial(pyrobnn.Ensemble(model, 2).fit, num_steps=2),
        partial(MCMC(kernels.MALA(model), 2).run),
    ):
        given = set()
        fit(Y, checkpoint=3, compile="theirs", progress=False)
        assert given == {(3, "theirs")}


@every_fitter
def test_asking_before_the_fit_says_so(name):
    with pytest.raises(ValueError, match=r"not been fitted|has not run"):
        FITTERS[name][0]().posterior()


def test_svi_gives_the_posterior_of_any_guide():
    def exact(x, y):
        normal = dist.MultivariateNormal(TWO_WEIGHTS.mean[None], TWO_WEIGHTS.covariance)
        pyro.sample("weight", normal.expand([len(x) // 3]).to_event(1))
        pyro.param("idle", torch.ones(()))

    svi = SVI(TWO_WEIGHTS.model(), exact, compile=False)
    svi.fit(*TWO_WEIGHTS.data, num_steps=1, progress=False)
    draws = svi.posterior().sample(1000)["weight"][:, 0]
    assert_moments(draws, TWO_WEIGHTS.mean, TWO_WEIGHTS.covariance)
    model = BNN(models.SNGP(nn.Linear(3, 3), 3, 1, num_random_features=4))
    for guide in (AutoNormal(model), guides.AutoHetSNGP(model)):
        svi = SVI(model, guide)
        svi.fit(X, Y, batch_size=4, num_steps=3, progress=False)
        expected = Posterior.from_guide(model, guide, X, Y).predict(X, num_samples=8, seed=0).means
        assert predictions(svi).equal(expected)


def test_pacoh_resumes_and_learn_prior_says_that_it_cannot(tmp_path):
    def fit(**options):
        tasks = [(X[:6], Y[:6]), (X[6:], Y[6:]), (X[3:9], -Y[3:9])]
        pacoh = meta.PACOH(network(), 2)
        return pacoh.fit(tasks, num_steps=8, tasks_per_step=2, seed=0, progress=False, **options)

    early = fit(checkpoint=tmp_path, callbacks=[stop_after(2)])
    resumed, whole = fit(checkpoint=tmp_path), fit()
    assert resumed.locs["0.bias"].equal(whole.locs["0.bias"])
    assert not early.locs["0.bias"].equal(whole.locs["0.bias"])
    with pytest.raises(TypeError, match="takes no checkpoint"):
        selection.learn_prior(network(), X, Y, checkpoint=tmp_path)


def test_a_folder_of_another_start_or_another_transition_is_refused(tmp_path):
    class Still(kernels.Transition):
        def step(self, state, inputs):
            return state

    def fit(init="fresh", **attributes):
        options = {"progress": False, "checkpoint": tmp_path / "members"}
        pyrobnn.Ensemble(network(), 2, init=init).fit(X, Y, num_steps=2, **options)
        vars(transition := Still()).update(attributes)
        MCMC(kernels.Custom(network(), transition), 2).fit(X, Y, checkpoint=tmp_path / "chain")

    fit(size=1e-3)
    for change, cause in (({"init": "prior"}, "init was 'fresh'"), ({"size": 1.0}, "size was")):
        with pytest.raises(ValueError, match=cause):
            fit(**change)


def test_patience_starts_anew_when_a_resumed_run_loses_its_validation(tmp_path):
    options = {"patience": 2, "checkpoint": tmp_path}
    fitted("PBP", epochs=3, validation=(X, Y), **options)
    history = fitted("PBP", epochs=8, **options).history
    assert (history.best_epoch, history.epoch_losses) == (
        7,
        fitted("PBP", epochs=8).history.epoch_losses,
    )


def test_run_says_when_its_options_go_to_a_model_that_takes_any_keyword():
    def model(x, y, **anything):
        return TWO_WEIGHTS.model()(x, y)

    with pytest.warns(pyrobnn.PyrobnnWarning, match="use MCMC.fit"):
        MCMC(kernels.MALA(model), 2, progress=False).run(*TWO_WEIGHTS.data, seed=0)


@every_fitter
def test_a_fit_that_cannot_start_leaves_the_last_result(name):
    fitter = fitted(name)
    before = predictions(fitter)
    with pytest.raises(ValueError, match="NaN"):
        fitter.fit(X, Y * torch.nan, progress=False)
    assert predictions(fitter).equal(before)


@every_fitter
def test_a_posterior_can_be_pickled_after_it_has_predicted(name):
    posterior = fitted(name).posterior()
    expected = posterior.predict(X, seed=0, compile="graph").mean
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(posterior)).predict(X, seed=0).mean, expected
    )


@pytest.mark.parametrize("name", ["IVON", "MCMC"])
def test_a_fitter_can_be_pickled_after_its_steps_were_recorded(name):
    fitter = fitted(name, compile="graph")
    twin = pickle.loads(pickle.dumps(fitter))
    for each in (fitter, twin):
        each.extend(2) if name == "MCMC" else each.fit(X, Y, num_steps=3, seed=0, progress=False)
    torch.testing.assert_close(predictions(twin), predictions(fitter))
