"""Choosing a prior by leave-one-out cross-validation, when 3 of 30 inputs matter."""

import arviz as az
import torch
from torch import nn

import pyrobnn
from pyrobnn import kernels, priors

torch.manual_seed(0)
x = torch.randn(80, 30)
y = x[:, :3] @ torch.tensor([0.8, -0.5, 0.3]) + 0.4 * torch.randn(80)

candidates = {
    "wide Gaussian": priors.Normal(1.0),
    "hierarchical": priors.Hierarchical(),
    "Cauchy": priors.Cauchy(),
}
fits = {}
for name, prior in candidates.items():
    model = pyrobnn.BNN(nn.Linear(30, 1), prior)
    mcmc = pyrobnn.MCMC(kernels.NUTS(model, max_tree_depth=5), 150, num_chains=4, progress=False)
    fits[name] = mcmc.run(x, y).posterior().to_arviz(x, y, num_prior_samples=0)

print(az.compare(fits).to_string())
