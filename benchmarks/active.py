"""Active learning on MNIST with repeated rows (Kirsch et al. 2019), beside random choice.

    python -m benchmarks.active

The pool holds each of 2,000 training images three times, with noise of its own in each copy.
"""

import warnings
from functools import partial

import torch
from torch.nn.functional import avg_pool2d

import pyrobnn
from benchmarks.common import header, load, remembered, row, with_error
from pyrobnn import active, evaluation, likelihoods, models

IMAGES, COPIES, FIRST, BATCH, ROUNDS = 2000, 3, 20, 10, 18
DRAWS = 200


def images(array):
    """At 14 by 14 pixels."""
    small = avg_pool2d(torch.as_tensor(array).reshape(-1, 1, 28, 28) / 255, 2).flatten(1)
    return (small - 0.13) / 0.28


CHOICES = {
    "random": lambda posterior, pool, targets: torch.randperm(len(pool))[:BATCH],
    "BALD": lambda posterior, pool, targets: active.bald(posterior, pool).topk(BATCH).indices,
    "BatchBALD": lambda posterior, pool, targets: active.batch_bald(posterior, pool, count=BATCH),
    "EPIG": lambda posterior, pool, targets: (
        active.epig(posterior, pool, targets=targets).topk(BATCH).indices
    ),
}


def fitted(x, y):
    model = pyrobnn.BNN(models.MLP(x.shape[1], 32, 10), likelihood=likelihoods.Categorical())
    kernel = pyrobnn.kernels.MCLMC(model, energy_variance=0.01)
    mcmc = pyrobnn.MCMC(kernel, DRAWS // 2, 150, num_chains=2, thinning=10, progress=False)
    return mcmc.fit(x, y)


def run(choose, seed):
    torch.manual_seed(seed)
    data = load("mnist.npz")
    order = torch.randperm(len(data["y_train"]))[: IMAGES + 100].numpy()
    x, y = images(data["x_train"][order]), torch.as_tensor(data["y_train"][order]).long()
    targets, x, y = x[IMAGES:], x[:IMAGES].repeat(COPIES, 1), y[:IMAGES].repeat(COPIES)
    x += 0.1 * torch.randn_like(x)
    labelled = torch.zeros(len(x), dtype=torch.bool)
    for digit in range(10):
        labelled[(y == digit).nonzero()[: FIRST // 10]] = True
    test, accuracies = (images(data["x_test"]), data["y_test"]), {}
    for number in range(ROUNDS + 1):
        posterior, pool = fitted(x[labelled], y[labelled]), (~labelled).nonzero()[:, 0]
        if (count := int(labelled.sum())) % 100 == 0:
            accuracies[count] = evaluation.accuracy(posterior.predict(test[0]), test[1])
        if number < ROUNDS:
            labelled[pool[choose(posterior, x[pool], targets)]] = True
    distinct = int(labelled.reshape(COPIES, -1).any(0).sum())
    return {"accuracy": list(accuracies.values()), "distinct": distinct}


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The first .* rows tell all the draws apart")
    header("Choice", "Accuracy at 100 labels", "At 200 labels", "Distinct images among the 200")
    for name, choose in CHOICES.items():
        runs = [remembered(f"active/{name}-{s}", partial(run, choose, s)) for s in range(5)]
        scores = [with_error([found["accuracy"][place] for found in runs]) for place in (0, 1)]
        row(name, *scores, with_error([found["distinct"] for found in runs], 0))
