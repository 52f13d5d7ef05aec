"""One worker on each of two machines. It writes only inside its working folder.

`crash WORK RANK` runs every work unbroken, leaves each one's checkpoint as it is in mid-run, and
ends when the worker `RANK` is killed in the middle of `WORK`. `resume` then finishes them all.
"""

import os
import shutil
import signal
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

from pyrobnn import BNN, IVON, MCMC, SVI, SWAG, Ensemble, Laplace, guides, kernels

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(15, 2, generator=GENERATOR), torch.randn(15, generator=GENERATOR)


def model():
    return BNN(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)))


def svi(callbacks, **options):
    guide = guides.AutoMeanField(model())
    trainer = SVI(guide.model, guide, compile="graph", split="data")
    trainer.fit(X, Y, batch_size=6, epochs=12, callbacks=callbacks, **options)
    return guide.posterior()


def ivon(**options):
    stepper = IVON(model(), compile="graph", split="data")
    stepper.fit(X, Y, batch_size=6, epochs=6, **options)
    return stepper.posterior()


def mcmc(kernel, split, draws, **options):
    return MCMC(kernel(model()), draws, draws // 2, num_chains=2, split=split).fit(X, Y, **options)


def descended(kind, split, **options):
    return kind(model(), split=split).fit(X, Y, batch_size=5, epochs=6, **options)


# Each takes the keywords that `finished` gives it, and returns a `Posterior`.
WORKS = {
    "SVI": svi,
    "IVON": ivon,
    "SGLD": partial(mcmc, partial(kernels.SGLD, step_size=1e-3, batch_size=6), "data", 30),
    "NUTS": partial(mcmc, partial(kernels.NUTS, max_tree_depth=2), "chains", 30),
    "members": partial(descended, partial(Ensemble, size=4), "members"),
    "SWAG": partial(descended, partial(SWAG, rank=2, num_iterates=4, collect_every=2), "data"),
    "Laplace": partial(descended, Laplace, "data"),
}


def finished(name, folder, seed, moment=None, action=None):
    """The work's result, and how often it called back. `action` follows call number `moment`."""
    calls = 0

    def callback(history):
        nonlocal calls
        calls += 1
        if calls == moment:
            action()

    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    saving = {"checkpoint": folder / "checkpoint", "checkpoint_seconds": 0}
    posterior = WORKS[name](callbacks=[callback], seed=0, progress=False, **saving)
    return {"calls": calls, "draws": posterior.sample(1000, seed=0)}


def crash(fatal, victim):
    unbroken = {name: finished(name, Path("unbroken", name), 0) for name in WORKS}
    torch.save(unbroken, "unbroken.pt")
    moments = {name: result["calls"] * 2 // 3 for name, result in unbroken.items()}
    # A launch is too dear to kill each work. A copy in mid-run is what a kill would leave on disk.
    for name in (name for name in WORKS if name != fatal):
        copy = partial(shutil.copytree, Path("copied", name), Path("broken", name))
        finished(name, Path("copied", name), 0, moments[name], copy)
    moment = moments[fatal] if os.environ["RANK"] == victim else None
    with noted_failure():
        finished(fatal, Path("broken", fatal), 0, moment, die)


def die():
    Path("killed").touch()
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def noted_failure():
    try:
        yield
    except Exception as error:
        Path("failure").write_text(repr(error))
        raise


def resume():
    # From another seed the networks start elsewhere, so a run that began anew would end elsewhere.
    torch.save({name: finished(name, Path("broken", name), 1) for name in WORKS}, "resumed.pt")


if __name__ == "__main__":
    {"crash": crash, "resume": resume}[sys.argv[1]](*sys.argv[2:])
