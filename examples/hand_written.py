"""A Pyro program of your own: counts from a network's rate plus an offset for each group."""

import pyro
import pyro.distributions as dist
import torch
from pyro.ops.indexing import Vindex
from torch import nn

import pyrobnn
from pyrobnn import guides, kernels

torch.manual_seed(0)
x, group = torch.randn(300, 2), torch.randint(4, (300,))
true_offset = torch.tensor([-0.6, -0.2, 0.2, 0.6])
y = torch.poisson((1 + x[:, 0].tanh() + true_offset[group]).exp())

f = pyrobnn.BayesianNet(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), name="f")


def model(x, group, y=None):
    offset = pyro.sample("offset", dist.Normal(0, 1).expand([4]).to_event(1))
    rate = (f(x).squeeze(-1) + Vindex(offset)[..., group]).exp()
    with pyro.plate("data", len(x)):
        return pyro.sample("y", dist.Poisson(rate), obs=y)


# A quick variational fit gives the chains somewhere sensible to start.
guide = guides.AutoMeanField(model)
pyrobnn.SVI(model, guide).fit(x, group, y, num_steps=500)
mcmc = pyrobnn.MCMC(kernels.NUTS(model, max_tree_depth=5), 150, num_chains=4, init=guide)
posterior = mcmc.run(x, group, y).posterior()

print(posterior.diagnose(x, group, y))
offset = posterior.sample(600)["offset"]
# The network's bias can absorb a common shift, so only differences between offsets are identified.
offset = offset - offset.mean(1, keepdim=True)
print("Offsets:", offset.mean(0), "true:", true_offset)
error = ((offset.mean(0) - true_offset) / offset.std(0)).abs().max()
print(f"Largest error, in posterior sds: {error:.1f}")
print("90% intervals of three new counts:", *posterior.predict(x[:3], group[:3]).interval(0.9))
