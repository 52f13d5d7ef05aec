"""The distributions of trained weights, and priors that match them (Fortuin et al. 2022)."""

import glob
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyrobnn import priors
from pyrobnn.core import checks, data
from pyrobnn.distributions.correlated_filters import pixel_distances
from pyrobnn.models.parameters import describe, table

FAMILIES = ("normal", "laplace", "student_t", "logistic", "cauchy", "correlated")
_LIKE_STUDENT_T = {"logistic": priors.Logistic, "cauchy": priors.Cauchy}

_FEWEST_WEIGHTS, _MOST_WEIGHTS = 8, 50_000
_DF_RANGE, _LENGTHSCALE_RANGE = (0.5, 1000.0), (0.05, 100.0)
_QQ_POINTS = 400


@dataclass(frozen=True, repr=False)
class WeightFit:
    """The distributions that `analyse_weights` has fitted to one weight tensor.

    The weights of all the networks are pooled. Each family is centred on zero and fitted by maximum
    likelihood. The families are "normal", "laplace", "student_t", "logistic", "cauchy" and, for
    convolutional filters of two or more pixels, "correlated".

    Attributes:
        values: The weights, with shape (networks, ...).
        priors: A dict from the name of each family to the fitted prior.
        log_likelihood: A dict from the name of each family to its mean log density for one weight.
        correlation: The correlations between a filter's flattened pixels, with shape
            (pixels, pixels). It is None for a tensor that holds no such filters.
    """

    values: Tensor  # (networks, *shape)
    priors: dict[str, Any]  # by family, fitted by maximum likelihood
    log_likelihood: dict[str, float]  # by family, for each weight
    correlation: Tensor | None  # between the pixels of a filter

    @property
    def df(self) -> float:
        """The fitted Student-t's degrees of freedom, from 0.5 to 1,000.

        A value below about 10 means heavy tails.
        """
        return float(self.priors["student_t"].df)

    @property
    def lengthscale(self) -> float | None:
        """The distance in pixels over which a filter's correlation falls by a factor of e.

        The smallest value, 0.05, means no correlation. It is None for a tensor without filters.
        """
        return getattr(self.priors.get("correlated"), "lengthscale", None)

    @property
    def family(self) -> str:
        """The name of the best family by the Bayesian information criterion.

        It is never "logistic" or "cauchy", because the Student-t represents both in this choice.
        """
        count = min(self.values.numel(), _MOST_WEIGHTS)
        penalties = dict.fromkeys(("student_t", "correlated"), math.log(count) / (2 * count))
        rivals = (name for name in self.log_likelihood if name not in _LIKE_STUDENT_T)
        return max(rivals, key=lambda f: self.log_likelihood[f] - penalties.get(f, 0))

    def quantiles(self, family: str = "normal") -> tuple[np.ndarray, np.ndarray]:
        """Compute the two axes of a Q-Q plot of the weights against a fitted family.

        Args:
            family: "normal" (the default), "laplace", "student_t", "logistic" or "cauchy".

        Returns:
            Two NumPy arrays of up to 400 points: the fitted family's quantiles, and the weights'
            own. The points are densest in the tails.

        Raises:
            ValueError: If `family` is not one of these.
        """
        from scipy import special, stats

        prior = self.priors[checks.one_of("family", family, FAMILIES[:-1])]
        ordered = np.sort(self.values.numpy(), axis=None)
        extent = math.log(2 * len(ordered))
        ranks = np.unique(
            (special.expit(np.linspace(-extent, extent, _QQ_POINTS)) * len(ordered)).astype(int)
        )
        standard = {"normal": stats.norm, "laplace": stats.laplace, "student_t": stats.t(self.df)}
        standard |= {name: getattr(stats, name) for name in _LIKE_STUDENT_T}
        return prior.scale * standard[family].ppf((ranks + 0.5) / len(ordered)), ordered[ranks]


class WeightAnalysis(dict[str, WeightFit]):
    """The result of `analyse_weights`: a dict from the name of each weight to its `WeightFit`.

    Printing it gives a table of each tensor's size, standard deviation, degrees of freedom,
    correlation length and best family.
    """

    def prior(self, family: str | None = None) -> dict[str, Any]:
        """Build a prior that matches the analysed weights, for `BNN(net, prior=...)`.

        Args:
            family: "normal", "laplace", "student_t", "logistic", "cauchy" or "correlated". The last
                gives a Gaussian prior to tensors without filters. With None, the default, each
                tensor gets its best family.

        Returns:
            A dict from the name of each analysed weight to its prior. Biases and gains are not in
            it, so they keep the default prior.

        Raises:
            ValueError: If `family` is unknown.
        """
        checks.one_of("family", family, (None, *FAMILIES))
        return {
            glob.escape(name): fit.priors.get(family or fit.family, fit.priors["normal"])
            for name, fit in self.items()
        }

    def plot_qq(self) -> Any:
        """Draw Q-Q plots of each weight against the normal, Laplace and Student-t fits.

        The points of a family that fits lie on the diagonal. This needs matplotlib.

        Returns:
            A new figure, with one panel for each weight tensor.
        """
        figure, panels = _panels(list(self))
        for ax, fit in zip(panels, self.values(), strict=True):
            labels = ("normal", "Laplace", f"Student-t, df {fit.df:.3g}")
            for family, label in zip(FAMILIES, labels, strict=False):
                ax.plot(*fit.quantiles(family), ".", markersize=3, label=label)
            ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
            ax.set(xlabel="fitted quantile", ylabel="weight")
            ax.legend(fontsize="small")
        return figure

    def plot_correlation(self) -> Any:
        """Draw the correlations between filter pixels against distance, with the fitted curve.

        This needs matplotlib.

        Returns:
            A new figure, with one panel for each convolutional weight tensor.

        Raises:
            ValueError: If the network has no convolutional filters of two or more pixels.
        """
        filters = {name: fit for name, fit in self.items() if fit.correlation is not None}
        if not filters:
            raise ValueError("The network has no convolutional filters of two or more pixels.")
        figure, panels = _panels(list(filters))
        for ax, fit in zip(panels, filters.values(), strict=True):
            distances = pixel_distances(fit.values.shape[3:])
            grid = torch.linspace(0, float(distances.max()), 100)
            assert fit.correlation is not None
            assert fit.lengthscale is not None
            ax.plot(distances.flatten(), fit.correlation.flatten(), ".", label="pairs of pixels")
            ax.plot(
                grid, (-grid / fit.lengthscale).exp(), label=f"lengthscale {fit.lengthscale:.2g}"
            )
            ax.set(xlabel="distance in pixels", ylabel="correlation")
            ax.legend(fontsize="small", loc="upper right")
        return figure

    def __repr__(self) -> str:
        rows = [["name", "weights", "sd", "df", "lengthscale", "best"]]
        for name, fit in self.items():
            numbers = (fit.priors["normal"].scale, fit.df, fit.lengthscale)
            cells = ["" if number is None else f"{number:.3g}" for number in numbers]
            rows.append([name, f"{fit.values.numel():,}", *cells, fit.family])
        return table(rows)


def analyse_weights(networks: nn.Module | Iterable[nn.Module]) -> WeightAnalysis:
    """Fit distributions to the weights of trained networks, to choose a prior that matches them.

    Trained dense layers tend to have heavy tails, and filters tend to have correlated pixels
    (Fortuin et al. 2022). This function measures both, for each weight or embedding tensor that has
    at least eight entries over all the networks. Biases and gains are left out.

    A prior that is fitted to the rows that the posterior will see counts those rows twice, so
    prefer networks that were trained on a related task.

    Args:
        networks: An ordinary trained `torch.nn.Module`, or a list of them with one architecture.

    Returns:
        A `WeightAnalysis`, whose `prior()` gives the matching prior.

    Raises:
        TypeError: If a network is not a torch module, or is already Bayesian.
        ValueError: If the architectures differ, no tensor is large enough, a weight is not finite,
            or more than a quarter of a tensor is exactly zero.

    Examples:
        >>> import torch, pyrobnn
        >>> net = torch.nn.Linear(8, 4)  # in practice, a trained network
        >>> analysis = pyrobnn.evaluation.analyse_weights(net)
        >>> model = pyrobnn.BNN(net, prior=analysis.prior("student_t"))
        >>> list(analysis)
        ['weight']
    """
    is_one = isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList)
    nets: list[Any] = [networks] if is_one or not isinstance(networks, Iterable) else list(networks)
    if not nets or not all(isinstance(net, nn.Module) for net in nets):
        raise TypeError(
            "analyse_weights takes a torch.nn.Module or a list of them; load a "
            "state dict into its network first."
        )
    if any(isinstance(layer, PyroModule) for net in nets for layer in net.modules()):
        raise TypeError(
            "analyse_weights takes plain trained networks; a Bayesian one holds "
            "only its starting values."
        )
    shapes = [{name: tuple(p.shape) for name, p in net.named_parameters()} for net in nets]
    if other := next((found for found in shapes if found != shapes[0]), None):
        raise ValueError(f"The networks must share one architecture; got {shapes[0]} and {other}.")
    analysis = WeightAnalysis()
    for name, value in nets[0].named_parameters():
        parameter = describe(nets[0], name, name, value)
        if (
            parameter.kind in ("weight", "embedding")
            and len(nets) * value.numel() >= _FEWEST_WEIGHTS
        ):
            values = torch.stack([net.get_parameter(name).detach().cpu().double() for net in nets])
            analysis[name] = _fit(name, values, parameter.is_filter and value.shape[2:].numel() > 1)
    if not analysis:
        raise ValueError(f"The network has no weight matrix of {_FEWEST_WEIGHTS} entries or more.")
    return analysis


def _fit(name: str, values: Tensor, is_filter: bool) -> WeightFit:
    from scipy import stats

    data.check_values(values, name)
    if (zeros := float((values == 0).double().mean())) > 0.25:
        raise ValueError(f"{zeros:.0%} of {name!r} is exactly zero, which no density describes.")
    flat = values.flatten().numpy()
    deviation, spread = float(np.sqrt(np.mean(flat**2))), float(np.abs(flat).mean())
    df, scale = _student_t(flat / deviation)
    fitted: dict[str, Any] = {
        "normal": priors.Normal(deviation),
        "laplace": priors.Laplace(spread),
        "student_t": priors.StudentT(df, scale * deviation),
    }
    scores = {
        "normal": _gaussian_score(deviation),
        "laplace": -math.log(2 * spread) - 1,
        "student_t": float(stats.t.logpdf(flat, df, 0, scale * deviation).mean()),
    }
    for family, prior in _LIKE_STUDENT_T.items():
        law = getattr(stats, family)
        width = deviation * float(law.fit(_representatives(flat / deviation), floc=0)[-1])
        fitted[family], scores[family] = prior(width), float(law.logpdf(flat, 0, width).mean())
    if not is_filter:
        return WeightFit(values, fitted, scores, None)
    slices = values.flatten(3).flatten(0, 2)
    moments = slices.T @ slices / len(slices)
    fitted["correlated"], scores["correlated"] = _correlated(
        moments, pixel_distances(values.shape[3:])
    )
    spreads = moments.diagonal().sqrt()
    return WeightFit(values, fitted, scores, moments / spreads / spreads[:, None])


def _gaussian_score(deviation: float) -> float:
    return -0.5 * math.log(2 * math.pi * math.e * deviation**2)


def _representatives(values: np.ndarray) -> np.ndarray:
    """Evenly spaced order statistics stand for a large tensor, tails included."""
    count = min(len(values), _MOST_WEIGHTS)
    return np.sort(values)[((np.arange(count) + 0.5) * len(values) / count).astype(int)]


def _student_t(standardised: np.ndarray) -> tuple[float, float]:
    from scipy import optimize, stats

    kept = _representatives(standardised)
    found = optimize.minimize(
        lambda logs: -stats.t.logpdf(kept, np.exp(logs[0]), 0, np.exp(logs[1])).mean(),
        [math.log(5), math.log(0.7)],
        bounds=[np.log(_DF_RANGE), (-20, 1)],
        tol=1e-12,
    )
    df, scale = np.exp(found.x)
    return float(df), float(scale)


def _correlated(moments: Tensor, distances: Tensor) -> tuple[Any, float]:
    """The best prior for filters with these second moments, and its score."""
    from scipy import optimize

    def profile(log_lengthscale: float) -> tuple[float, float]:
        kernel = torch.exp(-distances / math.exp(log_lengthscale))
        scale = math.sqrt(torch.linalg.solve(kernel, moments).trace() / len(kernel))
        return scale, _gaussian_score(scale) - float(kernel.logdet()) / (2 * len(kernel))

    best = optimize.minimize_scalar(
        lambda log: -profile(log)[1], bounds=np.log(_LENGTHSCALE_RANGE)
    ).x
    scale, score = profile(best)
    return priors.CorrelatedFilters(math.exp(best), scale), score


def _panels(titles: list[str]) -> tuple[Any, list[Any]]:
    from matplotlib import pyplot

    columns = min(len(titles), 4)
    rows = math.ceil(len(titles) / columns)
    figure = pyplot.figure(figsize=(3.2 * columns, 3 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1, title=t) for i, t in enumerate(titles)]
