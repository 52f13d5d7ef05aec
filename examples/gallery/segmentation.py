"""A label for every pixel, in torch's layout. Pixels that nobody labelled are marked -100."""

import arviz as az
import pyro
import torch
from torch import nn

import pyrobnn
from pyrobnn import guides, kernels, likelihoods


def simulate(count, size=8):
    """Noisy images, each with a bright square and a dark one on a plain ground."""
    labels = torch.zeros(count, size, size, dtype=torch.long)
    for image in labels:
        for label in (1, 2):
            top, left = torch.randint(size - size // 2 + 1, (2,))
            image[top : top + size // 2, left : left + size // 2] = label
    images = torch.tensor([0.0, 1.0, -1.0])[labels] + 0.5 * torch.randn(count, size, size)
    return images[:, None], labels


def build(net=None):
    net = net or nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1))
    return pyrobnn.BNN(net, likelihood=likelihoods.Categorical(), ignore=-100)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    model, (images, labels) = build(), simulate(40)
    labels[torch.rand(labels.shape) < 0.7] = -100

    guide = guides.AutoMeanField(model)
    svi = pyrobnn.SVI(model, guide)
    for _ in range(1000):
        svi.step(images, labels)
    kernel = kernels.NUTS(model, max_tree_depth=5)
    mcmc = pyrobnn.MCMC(kernel, 150, num_chains=2, init=guide, compile="graph")
    mcmc.run(images, labels)

    mcmc.posterior().save("segmentation.safetensors")
    posterior = pyrobnn.load("segmentation.safetensors", build())
    print(az.loo(posterior.to_arviz(images, labels)))  # it leaves out a whole image at a time

    new_images, new_labels = simulate(50)
    prediction = posterior.predict(new_images)  # `probs` is (images, height, width, classes)
    is_right = prediction.probs.argmax(-1) == new_labels
    print(f"accuracy: {is_right.float().mean():.2f}")
    print(f"entropy where right: {prediction.entropy[is_right].mean():.2f}")
    print(f"entropy where wrong: {prediction.entropy[~is_right].mean():.2f}")
