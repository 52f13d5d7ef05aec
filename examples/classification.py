"""A convolutional classifier of the digits 0-7, and whether it notices that 8 and 9 are new."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import pyrobnn
from pyrobnn import evaluation, guides, likelihoods, priors

torch.manual_seed(0)
digits = load_digits()
images, known = digits.images[:, None] / 16, digits.target < 8
x, x_test, y, y_test = train_test_split(images[known], digits.target[known], random_state=0)
x, x_valid, y, y_valid = train_test_split(x, y, test_size=0.15, random_state=0)


def build_model():
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 8))
    prior = {"0.weight": priors.CorrelatedFilters(), "3.weight": priors.StudentT(df=3)}
    return pyrobnn.BNN(net, prior, likelihoods.Categorical())


model = build_model()
guide = guides.AutoMeanField(model, estimator="flipout")
history = pyrobnn.SVI(model, guide).fit(
    x, y, batch_size=128, epochs=100, validation=(x_valid, y_valid), patience=20
)
print(f"Kept epoch {history.best_epoch} of {len(history.epoch_losses)}.")

Path("output").mkdir(exist_ok=True)
guide.posterior().save("output/digits.safetensors")
posterior = pyrobnn.load("output/digits.safetensors", build_model())

familiar, unfamiliar = posterior.predict(x_test), posterior.predict(images[~known])
print(evaluation.scores(familiar, y_test))
print("ROC area for unseen digits:", evaluation.ood_auroc(familiar, unfamiliar))
