"""A transformer with standard and fitted priors in each family, and with random attention."""

import copy
import sys
from collections import Counter
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pyrobnn
from benchmarks.common import header, remembered, row
from benchmarks.training import cosine_adam, images
from benchmarks.treebank import TAGS, sentences
from pyrobnn import evaluation, guides, likelihoods, models, priors

LENGTH, BATCH, RATE, DRAWS = 24, 64, 0.01, 20
EPOCHS = {"tags": 20, "mnist": 6}
STANDARD = {
    "normal": priors.Normal(1.0),
    "laplace": priors.Laplace(1.0),
    "logistic": priors.Logistic(1.0),
    "cauchy": priors.Cauchy(1.0),
    "student_t": priors.StudentT(3, 1.0),
}


@cache
def tags() -> tuple[Any, Any, dict[str, Any]]:
    """Sentences in pieces of 24 words. A rare word is its last two letters, and its case."""
    counts = Counter(word.lower() for words, _ in sentences("train") for word in words)

    def token(word: str) -> str:
        return word.lower() if counts[word.lower()] > 4 else f"{word[0].isupper()} {word[-2:]}"

    known = Counter(token(word) for words, _ in sentences("train") for word in words)
    numbers = {name: index + 2 for index, name in enumerate(n for n in known if known[n] > 1)}

    def encoded(part: str) -> Any:
        pairs = (
            torch.tensor([[numbers.get(token(word), 1) for word in words], labels])
            for words, labels in sentences(part)
        )
        pieces = (piece for pair in pairs for piece in pair.split(LENGTH, 1))
        x, y = torch.stack([F.pad(p, (0, LENGTH - p.shape[1])) for p in pieces], 1)
        return (x, x > 0), y

    shape = {"num_outputs": len(TAGS), "num_tokens": len(numbers) + 2, "pool": False}
    return encoded("train"), encoded("test"), shape


@cache
def mnist() -> tuple[Any, Any, dict[str, Any]]:
    """Each image is 16 patches of 7 by 7 pixels."""

    def patches(part: str, rows: int) -> tuple[Tensor, Tensor]:
        x, y = (values[:rows] for values in images("mnist", part))
        return F.unfold(x / 0.3, 7, stride=7).mT.contiguous(), y

    return patches("train", 10_000), patches("test", 2000), {"num_outputs": 10, "num_features": 49}


TASKS = {"tags": tags, "mnist": mnist}


def classifier(task: str, prior: Any = None, only: Any = None, **kind: Any) -> pyrobnn.BNN:
    torch.manual_seed(0)
    net = models.Transformer(**TASKS[task]()[2], num_heads=2, max_length=LENGTH, **kind)
    return pyrobnn.BNN(net, prior, likelihoods.Categorical(), only=only)


def train(task: str, model: pyrobnn.BNN, guide: Any, kl_weight: float = 1.0) -> None:
    optim = cosine_adam(RATE, EPOCHS[task])
    pyrobnn.SVI(model, guide, optim, pyrobnn.ELBO(kl_weight=kl_weight)).fit(
        *TASKS[task]()[0],
        epochs=EPOCHS[task],
        batch_size=BATCH,
        callbacks=[lambda _: optim.step()],
        progress=False,
    )


def scores(task: str, posterior: pyrobnn.Posterior) -> list[float]:
    x, y = TASKS[task]()[1]
    probs = posterior.predict(x, num_samples=DRAWS, seed=0).probs
    if task == "tags":
        probs, y = probs[x[1]], y[x[1]]
    return [
        float(probs[range(len(y)), y].log().mean()),
        float((probs.argmax(1) == y).float().mean()),
    ]


@cache
def ordinary(task: str) -> pyrobnn.BNN:
    model = classifier(task, only=[])
    train(task, model, lambda x, y: None)
    return model


def random_weights(task: str, family: str, is_fitted: bool) -> list[float]:
    prior: Any = STANDARD[family]
    if is_fitted:
        trained = copy.deepcopy(ordinary(task).net.module)
        prior = {"*": prior, **evaluation.analyse_weights(trained).prior(family)}
    guide = guides.AutoMeanField(classifier(task, prior), family=family)
    train(task, guide.model, guide)
    return scores(task, guide.posterior())


def random_attention(task: str, kind: str, kl_weight: float) -> list[float]:
    guide = guides.AutoAttention(classifier(task, only=[], attention=kind))
    train(task, guide.model, guide, kl_weight)
    return scores(task, guide.posterior())


RUNS: dict[str, Any] = {
    "maximum likelihood": lambda task: scores(task, pyrobnn.Posterior.from_model(ordinary(task))),
    **{
        f"{family}, {'fitted' if is_fitted else 'standard'} prior": partial(
            random_weights, family=family, is_fitted=is_fitted
        )
        for family in STANDARD
        for is_fitted in (False, True)
    },
    **{
        f"{kind} attention, KL weight {weight:g}": partial(
            random_attention, kind=kind, kl_weight=weight
        )
        for kind in ("gaussian", "dirichlet")
        for weight in (1.0, 0.001)
    },
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    names = sys.argv[1:] or list(TASKS)
    header("Log-likelihood and accuracy", *names)
    for label, run in RUNS.items():
        found = (remembered(f"transformers/{name}-{label}", partial(run, name)) for name in names)
        row(label, *(f"{fit:.3f}, {accuracy:.1%}" for fit, accuracy in found))
