"""Programs put together at random from Pyro's primitives, with Pyro as the judge."""

import itertools
import math
import random
from contextlib import ExitStack

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.reparam import LocScaleReparam
from torch import nn

from pyrobnn import ELBO, SVI, BayesianNet, Posterior, guides, kernels
from pyrobnn.primitives import sites
from tests.programs.helpers import exported, pointwise

pytestmark = pytest.mark.programs

FAMILIES = {
    "normal": lambda mean, scale: dist.Normal(mean, scale),
    "student": lambda mean, scale: dist.StudentT(4.0, mean, scale),
    "poisson": lambda mean, scale: dist.Poisson((mean.tanh() * scale).exp()),
    "bernoulli": lambda mean, scale: dist.Bernoulli(logits=mean * scale),
    "classes": lambda mean, scale: dist.Categorical(logits=torch.stack([mean, -scale * mean], -1)),
    "gamma": lambda mean, scale: dist.Gamma(1 + scale, mean.tanh().exp()),
}


class Program:
    """Rows in the plate "data", perhaps with cells in a plate inside it."""

    def __init__(self, seed):
        choose = random.Random(seed)
        self.rows, self.cells = choose.randint(2, 5), choose.choice([0, 2, 3])
        options = "network groups row_latent discrete factor penalty deterministic reparam"
        self.has = {name for name in options.split() if choose.random() < 0.45}
        self.batch = choose.choice([None, None, choose.randint(1, self.rows - 1)])
        self.fix = choose.choice([None, None, poutine.condition, poutine.do])
        self.scale = choose.choice([None, 0.5, "rows"][: 2 + ("discrete" not in self.has)])
        self.targets = {
            name: (
                choose.choice(list(FAMILIES)),
                choose.choice([None, "handler", "method", "obs_mask", "nan"]),
            )
            for name in ["y", "v"][: choose.randint(1, 2)]
        }
        self.net = BayesianNet(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), name="f")
        shape = (self.rows, self.cells) if self.cells else (self.rows,)
        self.x, self.weights = torch.randn(self.rows, 2), torch.rand(self.rows) + 0.5
        self.seen = {name: torch.rand(shape) < 0.7 for name in self.targets}
        self.seen = {n: s | (self.targets[n][1] is None) for n, s in self.seen.items()}
        self.seen["y"].view(-1)[0] = True
        self.clean = {
            name: FAMILIES[family](torch.zeros(shape), torch.ones(())).sample()
            for name, (family, _) in self.targets.items()
        }

    def data(self, is_filled):
        """Pyro needs possible values under a mask, and we get impossible ones."""
        fillers = {n: math.nan if y.is_floating_point() else -7 for n, y in self.clean.items()}
        return {
            name: y
            if is_filled and not self.masks_nan(name)
            else y.where(self.seen[name], fillers[name])
            for name, y in self.clean.items()
        }

    def masks_nan(self, name):
        return self.targets[name] == ("normal", "nan")

    def build(self, batch, imputes=True):
        def model(x, data):
            noise = pyro.sample("noise", dist.LogNormal(0.0, 0.3))
            gain = pyro.sample("gain", dist.Normal(1.0, noise))
            mean = gain * (self.net(x).squeeze(-1) if "network" in self.has else x[:, 0])
            if "groups" in self.has:
                with pyro.plate("group", 2):
                    effect = pyro.sample("effect", dist.Normal(gain, noise))
                mean = mean + effect[torch.arange(self.rows) % 2]
            if "penalty" in self.has:
                pyro.factor("penalty", -gain.square())
            dim = -2 if self.cells else -1
            with pyro.plate("data", self.rows, batch, dim=dim) as rows, ExitStack() as stack:
                mean, weights = (
                    v[rows, None] if self.cells else v[rows] for v in (mean, self.weights)
                )
                if self.scale:
                    stack.enter_context(
                        poutine.scale(scale=weights if self.scale == "rows" else self.scale)
                    )
                if "row_latent" in self.has:
                    mean = mean + pyro.sample("u", dist.Normal(0.0, noise))
                if "discrete" in self.has:
                    mean = mean + pyro.sample("z", dist.Bernoulli(logits=gain))
                if "deterministic" in self.has:
                    mean = pyro.deterministic("mean", mean, event_dim=0)
                if "factor" in self.has:
                    pyro.factor("extra", -mean.square())
                if self.cells:
                    stack.enter_context(pyro.plate("cell", self.cells, dim=-1))
                for name, (family, mask) in self.targets.items():
                    y, seen, given = (
                        data[name][rows],
                        self.seen[name][rows],
                        FAMILIES[family](mean, noise),
                    )
                    if self.masks_nan(name):
                        pyro.sample(name, dist.NanMaskedNormal(mean, noise), obs=y)
                    elif mask == "obs_mask" and imputes:
                        pyro.sample(name, given, obs=y, obs_mask=seen)
                    elif mask == "method":
                        pyro.sample(name, given.mask(seen), obs=y)
                    else:
                        with poutine.mask(mask=seen):
                            pyro.sample(name, given, obs=y)

        if self.fix:
            model = self.fix(model, data={"noise": torch.tensor(0.7)})
        if self.has >= {"reparam", "groups"}:
            model = poutine.reparam(model, {"effect": LocScaleReparam(0.0)})
        return model

    def by_pyro(self, values):
        """The log density, and each row's log-likelihood. Summed over, missing values are masks."""
        model, runs = self.build(None, imputes=False), []
        shape = (self.rows, 1) if self.cells else (self.rows,)
        for z in (0.0, 1.0) if "discrete" in self.has else (0.0,):
            fixed = poutine.condition(model, values | {"z": torch.full(shape, z)})
            runs.append(poutine.trace(fixed).get_trace(self.x, self.data(True)))
            runs[-1].compute_log_prob()

        def by_row(names):
            total = torch.zeros(len(runs), self.rows)
            for (index, run), name in itertools.product(enumerate(runs), names):
                if name in run.nodes:
                    site = run.nodes[name]
                    total[index] += (site["log_prob"] / site["scale"]).reshape(self.rows, -1).sum(1)
            return total.logsumexp(0)

        terms = by_row(["z", "extra", *self.targets])
        scale = self.weights if self.scale == "rows" else self.scale or 1.0
        others = (
            s for n, s in sites.sample_sites(runs[0]) if n not in ("z", "extra", *self.targets)
        )
        return sum(site["log_prob_sum"] for site in others) + (scale * terms).sum(), terms


@pytest.mark.parametrize("seed", range(60))
def test_density_pointwise_terms_and_recorded_step_equal_pyros(seed):
    torch.manual_seed(seed)
    program = Program(seed)
    model, args = program.build(program.batch), (program.x, program.data(False))

    potential = kernels.NUTS(program.build(None)).potential_on(args, {})
    free = 0.5 * torch.randn(3, potential.layout.size)
    parts = potential.layout.split(free)
    draws = potential.layout.constrain(parts)
    theirs = [program.by_pyro({n: v[i] for n, v in draws.items()}) for i in range(3)]
    densities, terms = (torch.stack(column) for column in zip(*theirs, strict=True))
    torch.testing.assert_close(-potential.value(free), densities + parts.get("noise", 0.0))
    assert potential.value_and_gradient(free)[1].isfinite().all()

    posterior = Posterior.from_samples(model, draws, *args)
    torch.testing.assert_close(sum(posterior.log_likelihood(*args).values()), terms)
    seen = [mask.reshape(program.rows, -1).any(1) for mask in program.seen.values()]
    rows = torch.stack(seen).any(0) | ("factor" in program.has)
    torch.testing.assert_close(pointwise(exported(posterior, *args)), terms[:, rows])

    runs = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        own = model if is_ours else config_enumerate(program.build(program.batch, imputes=False))
        data = args if is_ours else (program.x, program.data(True))
        guide = guides.AutoMeanField(own, init_loc_fn=lambda site: site["fn"].mean.detach())
        guide.leave_out([f"{name}_unobserved" for name in program.targets])
        guide(*data)
        optim, loss = (
            pyro.optim.Adam({"lr": 0.01, "eps": 1.0}),
            TraceEnum_ELBO(max_plate_nesting=2) if "discrete" in program.has else Trace_ELBO(),
        )
        svi = (
            SVI(own, guide, optim, ELBO(), compile="graph")
            if is_ours
            else pyro.infer.SVI(own, guide, optim, loss)
        )
        losses = []
        for step in range(4):
            torch.manual_seed(step)
            with pytest.MonkeyPatch.context() as patch:
                # Pyro's losses sample every KL.
                patch.setattr("pyrobnn.svi.terms._with_ordered_parents", lambda *_: ())
                losses.append(svi.step(*data))
        assert not is_ours or svi.route == "graph"
        runs.append((torch.tensor(losses), guide.state_dict()))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)
