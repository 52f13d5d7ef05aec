"""Four heads on two moons with some wrong labels. Only the Gaussian process knows what is far."""

from pathlib import Path

import pyro
import torch
from matplotlib import pyplot
from sklearn.datasets import make_moons

import pyrobnn
from pyrobnn import evaluation, guides, likelihoods, models, priors

torch.manual_seed(0)
x, y = (torch.tensor(array) for array in make_moons(400, noise=0.1, random_state=0))
x = ((x - x.mean(0)) / x.std(0)).float()
# Labels are unreliable at the left end of the upper moon.
y = torch.where((x[:, 0] < -1.2) & (torch.rand(len(x)) < 0.3), 1 - y, y)
grid = torch.cartesian_prod(torch.linspace(-6, 6, 50), torch.linspace(-6, 6, 50))
is_far = torch.cdist(grid, x).amin(1) > 2.5

LINEAR = {"norm_bound": None, "num_random_features": 0}
GAUSSIAN_PROCESS = {"norm_bound": 0.95, "num_random_features": 512, "lengthscale": 1.5}
HEADS = {
    "deterministic": (LINEAR, 0),
    "heteroscedastic": (LINEAR, 1),
    "SNGP": (GAUSSIAN_PROCESS, 0),
    "HetSNGP": (GAUSSIAN_PROCESS, 1),
}

figure, axes = pyplot.subplots(1, 4, figsize=(13, 3.2), layout="constrained")
for ax, (name, (head, noise_rank)) in zip(axes, HEADS.items(), strict=True):
    net = models.SNGP(models.MLP(2, [32] * 3, None, residual=True), 32, 2, noise_rank, **head)
    likelihood = likelihoods.HeteroscedasticCategorical(num_samples=32)
    model = pyrobnn.BNN(net, priors.Normal(3.0), likelihood)
    guide = guides.AutoHetSNGP(model, "per_output" if head is GAUSSIAN_PROCESS else None)
    svi = pyrobnn.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}))
    svi.fit(x, y, num_steps=300, batch_size=100, progress=False)
    posterior = guide.posterior(x, y)

    on_data, entropy = posterior.predict(x), posterior.predict(grid, num_samples=100).entropy
    print(
        f"{name}: accuracy {evaluation.accuracy(on_data, y):.3f}, entropy on the data "
        f"{on_data.entropy.mean():.2f} and far away {entropy[is_far].mean():.2f}"
    )
    image = ax.imshow(
        entropy.reshape(50, 50).T, origin="lower", extent=(-6, 6, -6, 6), vmin=0, vmax=0.7
    )
    ax.scatter(*x.T, c=y, s=3, cmap="coolwarm")
    ax.set_title(name)
figure.colorbar(image, ax=axes, label="predictive entropy (nats)")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/two_moons.png", dpi=70)
