"""Two processes under torchrun, on loopback, reach the posterior of one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pyrobnn import MCMC, SVI, Ensemble, guides, kernels
from tests.problems import LinearGaussian, assert_mean, assert_moments
from tests.processes import job
from tests.processes.job import PROBLEM, X, Y

pytestmark = pytest.mark.slow


def launch(folder):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    child = subprocess.run(
        [sys.executable, "-m", *command, "-m", job.__name__, folder],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert child.returncode == 0, child.stderr[-6000:]
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_processes_reach_the_posterior_of_one(tmp_path, subtests):
    first, second = launch(tmp_path)  # once: most of the cost is in starting them
    (tmp_path / "alone").mkdir()
    for name in (work.__name__ for work in (*job.AS_ALONE, *job.OTHERS)):
        with subtests.test(f"both return the same: {name}"):
            torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
    for work in job.AS_ALONE:
        with subtests.test(f"step for step as one process: {work.__name__}"):
            alone = job.result_of(work, tmp_path / "alone")
            torch.testing.assert_close(first[work.__name__], alone, rtol=1e-3, atol=1e-3)
    with subtests.test("SVI with a loader counts the prior once"):
        assert_mean(first["svi_loader"], PROBLEM.mean, chained=True)
    with subtests.test("SGLD with a loader counts the prior once"):
        assert_moments(
            first["shared_chains_loader"], PROBLEM.mean, PROBLEM.covariance, chained=True
        )
    with subtests.test("members that share a loader count the prior once"):
        assert (first["shared_members_loader"][:, 0] - PROBLEM.mean).abs().max() < 0.1
    with subtests.test("spread chains are distinct, and exact"):
        draws = first["spread_chains"]
        assert len(draws[:, -1, 0].unique()) == 3
        assert_moments(draws, PROBLEM.mean, PROBLEM.covariance, chained=True)
    with subtests.test("each spread member is the mode of its own resample"):
        weights, resamples = first["spread_members"]
        assert len(resamples.unique(dim=0)) == 5
        modes = torch.stack([LinearGaussian(X[rows], Y[rows]).mean for rows in resamples])
        torch.testing.assert_close(weights, modes, rtol=0, atol=1e-3)
    for messages, steps in (first["mistakes"], second["mistakes"]):
        with subtests.test("a mistake raises in both, and they can go on"):
            assert messages.keys() == CAUSES.keys()
            assert all(cause in messages[name] for name, cause in CAUSES.items()), messages
            assert steps == 2
    with subtests.test("another number of processes is refused"):
        mcmc = MCMC(kernels.NUTS(PROBLEM.model()), 5, checkpoint=tmp_path / "spread")
        with pytest.raises(ValueError, match="ran in 2 process"):
            mcmc.run(X, Y)


CAUSES = {
    "own rows in fit": "differ in the data's checksum",
    "own rows in run": "differ in the data's checksum",
    "own loader in fit": "needs sampler=DistributedSampler",
    "own data set": "some rows of the loader's data set",
    "own data set in run": "some rows of the loader's data set",
    "scaled down": "num_data=",
    "other priors in fit": "losses differ",
    "no num_data": "num_data=",
    "other priors": "densities differ",
    "idle": "num_chains=1 leaves",
    "swapped chains": "another machine's disk",
    "swapped file": "another machine's disk",
    "one has NaN": "non-finite",
}


def test_a_prior_counted_twice_would_be_noticed():
    twice = (PROBLEM.precision + torch.eye(2)).inverse()
    assert (twice.diag() < 0.75 * PROBLEM.covariance.diag()).all()


def test_a_distributed_sampler_shows_one_process_every_row_in_time():
    seen, rows = set(), TensorDataset(X, Y)

    def model(x, y):
        seen.update(y.tolist())
        return bnn(x, y)

    bnn, loader = PROBLEM.model(), DataLoader(rows, 4, sampler=DistributedSampler(rows, 2, 0))
    SVI(model, guides.AutoMeanField(model), compile=False).fit(loader, epochs=20, progress=False)
    assert seen == set(Y.tolist())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda model: MCMC(kernels.NUTS(model), 5, split="data"), "use split='chains'"),
        (lambda model: MCMC(kernels.NUTS(model), 5, split="members"), "split must be one of"),
        (lambda model: Ensemble(model, 4, repulsion="svgd", split="members"), "in one process"),
    ],
)
def test_what_cannot_be_split_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build(PROBLEM.model())
