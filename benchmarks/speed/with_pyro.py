"""The same models as plain Pyro programs, with Pyro's own inference."""

from itertools import cycle, islice

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.speed.workloads import NUTS_STEP_SIZE, Timed, Workload

torch.set_num_threads(1)


def build(work: Workload):
    def model(x, y=None):
        model.calls += 1
        for i, (fan_in, fan_out) in enumerate(work.layers()):
            prior = dist.Normal(0.0, (2 / fan_in) ** 0.5).expand([fan_out, fan_in])
            weight = pyro.sample(f"w{i}", prior.to_event(2))
            bias = pyro.sample(f"b{i}", dist.Normal(0.0, 1.0).expand([fan_out]).to_event(1))
            x = F.linear(x.relu() if i else x, weight, bias)
        if work.classifies:
            target = dist.Categorical(logits=x)
        else:
            target = dist.Normal(x.squeeze(-1), pyro.sample("scale", dist.HalfNormal(1.0)))
        with pyro.plate("data", work.total_rows, subsample=torch.arange(len(x))):
            pyro.sample("y", target, obs=y)

    model.calls = 0
    return model


def svi(work: Workload, validate: bool = True) -> Timed:
    pyro.enable_validation(validate)
    model, steps = build(work), max(work.units // 50, 10)
    stepper = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO())
    batches = cycle([tuple(map(torch.tensor, batch)) for batch in work.batches()])
    return lambda: len([stepper.step(x, y) for x, y in islice(batches, steps)])


def nuts(work: Workload, validate: bool = True) -> Timed:
    """One chain, since Pyro runs chains one after another. Its MCMC never validates."""
    model, data = build(work), tuple(map(torch.tensor, work.data()))
    options = {"step_size": NUTS_STEP_SIZE, "adapt_step_size": False, "max_tree_depth": 7}

    def run() -> int:
        model.calls = 0
        kernel = NUTS(model, init_strategy=pyro.infer.autoguide.init_to_median, **options)
        MCMC(kernel, 3, 0, disable_progbar=True).run(*data)
        return model.calls

    return run


def predict(work: Workload, validate: bool = True) -> Timed:
    pyro.enable_validation(validate)
    model, (x, y) = build(work), map(torch.tensor, work.data())
    guide = AutoNormal(model)
    guide(x, y)
    predictive = Predictive(model, guide=guide, num_samples=work.draws, return_sites=["y"])
    return lambda: len([predictive(x)])
