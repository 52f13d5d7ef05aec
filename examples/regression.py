"""Regression with a gap in the data, fitted by an SVI.step loop over minibatches."""

from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import torch
from torch import nn

import pyrobnn
from pyrobnn import evaluation, guides


def make_data(rows):
    x = torch.cat([torch.rand(rows // 2, 1) - 1.5, torch.rand(rows // 2, 1) + 0.5])
    return x, (2 * x[:, 0]).sin() + 0.1 * torch.randn(rows)


torch.manual_seed(0)
(x, y), (x_test, y_test) = make_data(200), make_data(200)

net = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1))
model = pyrobnn.BNN(net, num_data=len(x))
print(model.summary())

guide = guides.AutoMeanField(model, estimator="local")
optim = pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.999})
svi = pyrobnn.SVI(model, guide, optim, pyrobnn.ELBO(kl_weight=pyrobnn.linear_warmup(500)))
for _ in range(750):
    for rows in torch.randperm(len(x)).split(50):
        svi.step(x[rows], y[rows])

posterior = guide.posterior()
print(evaluation.scores(posterior.predict(x_test), y_test))

grid = torch.linspace(-3, 3, 200)
prediction = posterior.predict(grid[:, None])
spread = 1.645 * prediction.epistemic.sqrt()
plt.fill_between(grid, *prediction.interval(0.9), alpha=0.25, label="90% of observations")
plt.fill_between(
    grid, prediction.mean - spread, prediction.mean + spread, alpha=0.4, label="epistemic part"
)
plt.plot(grid, prediction.mean, label="mean")
plt.plot(x, y, "k.", markersize=3)
plt.gca().set(xlabel="x", ylabel="y")
plt.legend()
Path("output").mkdir(exist_ok=True)
plt.savefig("output/regression.png", dpi=120)
