"""Work that two processes share. Alone, the same functions give the answers to compare with."""

import os
import sys
from functools import partial
from pathlib import Path

import pyro
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pyrobnn import (
    BNN,
    IVON,
    MCMC,
    SVI,
    SWAG,
    VOGN,
    Ensemble,
    Laplace,
    NoisyKFAC,
    guides,
    kernels,
    likelihoods,
    meta,
    priors,
)
from pyrobnn.core.data import map_arrays
from tests.problems import LinearGaussian, mlp, settled

RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GENERATOR = torch.Generator().manual_seed(0)
# So few and so small that the prior is half of the precision. Odd, so that shares are unequal.
PROBLEM = LinearGaussian(
    0.4 * torch.randn(7, 2, generator=GENERATOR), 2 * torch.randn(7, generator=GENERATOR)
)
X, Y = PROBLEM.data
QUIET = {"progress": False}


def mean_field(model, rate=0.05, **options):
    optim = pyro.optim.Adam({"lr": rate})
    guide = guides.AutoMeanField(model, "weights")
    guide(X, Y)  # else one process and two would set it up with other random numbers
    return SVI(model, guide, optim, split="data", **options)


def loader(batch_size, shift=0):
    rows = TensorDataset(X + shift, Y)
    return DataLoader(rows, batch_size, sampler=DistributedSampler(rows, COUNT, RANK))


def svi_fits(folder):
    found = []
    for batch_size in (None, 3):
        svi = mean_field(BNN(mlp(2, 3, 1)))
        history = svi.fit(X, Y, batch_size=batch_size, num_steps=151, seed=0, **QUIET)
        assert svi.route != "eager"
        found.append([svi.tensors(), torch.tensor(history.losses)])
    return found


def svi_steps(folder):
    svi = mean_field(BNN(mlp(2, 3, 1), num_data=len(X)))
    losses = [svi.step(X[RANK::COUNT], Y[RANK::COUNT]) for _ in range(20)]
    return svi.tensors(), torch.tensor(losses)


def svi_idle_parameter(folder):
    def model(x, y):
        return bnn(x * pyro.param("idle", torch.ones(())).detach(), y)

    bnn, optim = PROBLEM.model(), pyro.optim.Adam({"weight_decay": 0.1})
    SVI(model, guides.AutoMeanField(model), optim, split="data").fit(X, Y, num_steps=9, **QUIET)
    return pyro.param("idle")


def svi_resumed(folder):
    for epochs in (2, 5):
        svi = mean_field(BNN(mlp(2, 3, 1)))
        svi.fit(X, Y, batch_size=4, epochs=epochs, seed=0, checkpoint=folder / "svi", **QUIET)
    return svi.tensors()


def svi_seeded_apart(folder):
    torch.manual_seed(RANK)
    net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    svi = mean_field(BNN(net, priors.Pretrained(), only="2.*"))
    svi.fit(X, Y, epochs=30, validation=(X[RANK:], -Y[RANK:]), patience=2, **QUIET)
    return svi.tensors()


def svi_loader(folder):
    torch.manual_seed(RANK)
    svi, batches = mean_field(PROBLEM.model(), 0.02), loader(4)
    return settled(
        lambda: svi.fit(batches, epochs=3, **QUIET),
        lambda: svi.guide.stored_parameter("loc.weight"),
        steps=300,
    )


def shared_chains(folder):
    model, found = BNN(mlp(2, 3, 1)), []
    for kernel in (
        kernels.SGLD(model, 0.001, 5),
        kernels.SGHMC(model, 0.01),
        kernels.GGMC(model, 0.01, 4),
        kernels.ConstantSGD(PROBLEM.model(), batch_size=2),
    ):
        options = {"num_chains": 2, "seed": 0, "split": "data", **QUIET}
        found.append(MCMC(kernel, 10, 30, **options).run(X, Y).get_samples())
    return found


def shared_chains_resumed(folder):
    options = {"seed": 0, "split": "data", "checkpoint": folder / "shared", **QUIET}
    for draws in (5, 12):
        mcmc = MCMC(kernels.SGLD(PROBLEM.model(), 0.05, 4), draws, 5, **options).run(X, Y)
    return mcmc.get_samples()


def shared_chains_loader(folder):
    torch.manual_seed(RANK)
    kernel = kernels.SGLD(PROBLEM.model(), 0.02)
    mcmc = MCMC(kernel, 800, 100, num_chains=8, split="data", **QUIET).run(loader(4))
    assert mcmc.route != "eager"
    return mcmc.get_samples(group_by_chain=True)["weight"][:, :, 0]


def spread_chains(folder):
    options = {"num_chains": 3, "split": "chains", "checkpoint": folder / "spread", **QUIET}
    for draws in (50, 300):
        mcmc = MCMC(kernels.NUTS(PROBLEM.model()), draws, 100, seed=0, **options).run(X, Y)
    mcmc.extend(100)
    assert len(mcmc.last_state["weight"]) == len(mcmc.diagnostics()["divergences"]) == 3
    assert mcmc.posterior().to_arviz(X, Y).sample_stats["diverging"].shape == (3, 400)
    return mcmc.get_samples(group_by_chain=True)["weight"][:, :, 0]


def spread_members(folder):
    ensemble = Ensemble(PROBLEM.model(), 5, bootstrap=True, split="members")
    posterior = ensemble.fit(X, Y, num_steps=400, learning_rate=0.1, seed=0, **QUIET)
    assert ensemble.losses.shape == (400, 5)
    return posterior.sample(5)["weight"][:, 0], ensemble.resamples


def natural_gradients(folder):
    found = []
    # Drawn labels would follow a process's own rows, so one process would see other ones.
    for kind in (IVON, VOGN, partial(NoisyKFAC, fisher="empirical")):
        torch.manual_seed(0)
        stepper = kind(
            BNN(mlp(2, 3, 1), only=["*.weight", "0.bias"]), compile="graph", split="data"
        )
        stepper.guide(X, Y)
        stepper.fit(X, Y, batch_size=5, num_steps=24, seed=0, **QUIET)
        assert stepper.route != "eager"
        found.append(stepper.tensors())
    return found


def shared_descents(folder):
    model, found = BNN(mlp(2, 3, 1)), []
    for fitter in (
        Ensemble(model, 3, bootstrap=True, split="data"),
        Ensemble(model, 3, repulsion="svgd", split="data"),
        SWAG(model, 2, sgd_rate=1e-4, num_iterates=5, collect_every=3, split="data"),
        Laplace(model, "full", split="data"),
    ):
        options = {"batch_size": 5, "num_steps": 110, "validation": (X, Y), "seed": 0, **QUIET}
        found += [fitter.fit(X, Y, **options).sample(3, seed=0), fitter.losses[:110]]
        assert fitter.route != "eager" or isinstance(fitter, SWAG)
    return found


def shared_curvature(folder):
    x = torch.randn(700, 2)
    posterior = Laplace(BNN(mlp(2, 3, 1)), split="data").fit(x, x[:, 0], num_steps=0, **QUIET)
    return torch.tensor(posterior.log_evidence)


def shared_tasks(folder):
    torch.manual_seed(RANK)
    tasks = [(X, Y), (X[2:], -Y[2:]), (-X, Y), (X[:4], Y[:4])]
    pacoh = meta.PACOH(BNN(mlp(2, 3, 1)), 2, split="data")
    return pacoh.fit(tasks, num_steps=10, **QUIET).locs


def shared_members_loader(folder):
    torch.manual_seed(RANK)
    ensemble = Ensemble(PROBLEM.model(), 8, split="data")
    return ensemble.fit(loader(4), num_steps=600, learning_rate=0.05, **QUIET).sample(8)["weight"]


def mistakes(folder):
    own, model = slice(RANK, None, COUNT), PROBLEM.model()
    other_prior = BNN(nn.Linear(2, 1), priors.Normal(1.0 + RANK), likelihoods.Gaussian(1.0))
    batched = mean_field(PROBLEM.model(num_data=len(X)))
    shard = DataLoader(TensorDataset(X[own], Y[own]), 2, shuffle=True)
    disk = folder / f"disk {RANK}"  # with what the other process had saved
    (other := disk / "chains" / f"process-{1 - RANK}-of-2").mkdir(parents=True)
    for path in (other / "state.safetensors", *[disk / "svi"] * RANK):
        path.touch()
    calls = {
        "own rows in fit": lambda: mean_field(model).fit(X[own], Y[own]),
        "own rows in run": lambda: MCMC(kernels.SGLD(model), 5, split="data").run(X[own], Y[own]),
        "own loader in fit": lambda: mean_field(model).fit(shard),
        "own data set": lambda: mean_field(model).fit(loader(2, RANK)),
        "own data set in run": lambda: MCMC(kernels.SGLD(model), 5, split="data").run(
            loader(2, RANK)
        ),
        "scaled down": lambda: mean_field(pyro.poutine.scale(model, 0.1)).step(X[own], Y[own]),
        "other priors in fit": lambda: mean_field(other_prior).fit(X, Y),
        "no num_data": lambda: mean_field(model).step(X[own], Y[own]),
        "other priors": lambda: Ensemble(other_prior, 2, split="members").fit(X, Y),
        "idle": lambda: MCMC(kernels.NUTS(model), 5, split="chains").run(X, Y),
        "swapped chains": lambda: MCMC(
            kernels.NUTS(model), 5, num_chains=2, split="chains", checkpoint=disk / "chains"
        ).run(X, Y),
        "swapped file": lambda: mean_field(model).fit(X, Y, checkpoint=disk / "svi"),
        "a good step": lambda: batched.step(X[own], Y[own]),
        "one has NaN": lambda: batched.step(X[own], Y[own] / (1 - RANK)),
        "the next step": lambda: batched.step(X[own], Y[own]),
    }
    messages = {}
    for name, call in calls.items():
        try:
            call()
        except (ValueError, RuntimeError) as error:
            messages[name] = str(error)
    return messages, batched.steps_taken


AS_ALONE = [
    svi_fits,
    svi_steps,
    svi_idle_parameter,
    svi_resumed,
    shared_chains,
    shared_chains_resumed,
    natural_gradients,
    shared_descents,
    shared_curvature,
]
OTHERS = [
    svi_seeded_apart,
    svi_loader,
    shared_chains_loader,
    spread_chains,
    spread_members,
    shared_tasks,
    shared_members_loader,
]


def result_of(work, folder):
    pyro.clear_param_store()
    torch.manual_seed(0)
    return work(folder)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    results = {work.__name__: result_of(work, out) for work in (*AS_ALONE, *OTHERS, mistakes)}
    torch.save(map_arrays(lambda tensor, _: tensor.detach(), results, ""), out / f"{RANK}.pt")
