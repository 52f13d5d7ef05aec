"""The checks of `Posterior.diagnose`. They judge predictions, as weights are not identified."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyrobnn.diagnostics.arviz_versions import Arrays, ess_and_rhat, leave_one_out
from pyrobnn.diagnostics.findings import Diagnosis, Finding
from pyrobnn.diagnostics.losses import loss_findings
from pyrobnn.diagnostics.samplers import sampler_findings

COVERAGE_MASS = 0.9
# Among hundreds of quantities, the worst may be worse than any one of them should be.
_LARGEST_RHAT, _LARGEST_WORST_RHAT = 1.05, 1.2
_SMALLEST_ESS, _SMALLEST_WORST_ESS = 100, 20
_MOST_QUANTITIES, _MOST_AT_ONCE = 500, 2**22
FEWEST_DRAWS = 30  # for importance sampling
_COVERAGE_SLACK, _FULL_COVERAGE = 0.03, 0.995
_WITHOUT_CHAINS = {
    "variational": "These are independent draws from a variational approximation, so chain "
    "diagnostics cannot say whether it is close to the posterior. It is often too narrow, and "
    "pyrobnn.check_spread measures by how much.",
    "laplace": "These are independent draws from a Gaussian around one mode, so chain diagnostics "
    "cannot say whether it is close to the posterior. Judge it on held-out rows.",
    "ensemble": "An ensemble's members are optimised, not sampled, so chain diagnostics do not "
    "apply. They fit their training rows closely: judge them on held-out ones.",
    "swag": "SWAG's spread follows its learning rate, and chain diagnostics cannot say whether it "
    "is the posterior's. Judge it on held-out rows.",
    "pbp": "PBP counts the rows again in each pass, so its weights are often too certain. Judge it "
    "on held-out rows.",
    "point": "This is one network with no random weights. Judge it on held-out rows.",
}


class Coverage(NamedTuple):
    inside: np.ndarray
    is_discrete: bool


def diagnose(
    *,
    method: str,
    settings: Mapping[str, Any],
    predictions: Arrays,
    log_likelihood: Arrays,
    sample_stats: Arrays,
    coverage: Mapping[str, Coverage],
    left_out: Sequence[str] = (),
) -> Diagnosis:
    """Arrays have shape (chain, draw, ...). `left_out` names the terms that belong to no row."""
    findings, efficiency = [], 1.0
    quantities = _quantities([*predictions.values(), *log_likelihood.values()])
    chains, draws = quantities.shape[:2]
    if method in _WITHOUT_CHAINS:
        findings.append(Finding("Convergence", "note", None, _WITHOUT_CHAINS[method]))
    elif draws < 4:
        text = f"{draws} draw(s) a chain are too few to judge."
        findings.append(Finding("ESS", "bad", None, text, "draw more samples."))
    elif not quantities.shape[-1]:
        text = "Every draw predicts the same."
        findings.append(
            Finding("ESS", "bad", 1.0, text, "a smaller step size, or a longer warm-up.")
        )
    else:
        ess, rhat = ess_and_rhat(quantities)
        findings += [_rhat(rhat, chains), _ess(ess, chains * draws)]
        efficiency = min(float(np.mean(ess)) / (chains * draws), 1.0)
    findings += sampler_findings(sample_stats, settings)
    findings += loss_findings(settings, sum(v[0, 0].size for v in log_likelihood.values()))
    for name, values in log_likelihood.items():
        findings.append(
            _pareto(_title("Pareto k", name, log_likelihood), values, efficiency, method)
        )
    if left_out:
        text = f"LOO counts {', '.join(left_out)} as a part of the prior, and not as data."
        advice = 'if these are data, put them in the plate "data", with one term for each row.'
        findings.append(Finding("Factors", "note", None, text, advice))
    for name, covered in coverage.items():
        findings.append(_coverage(_title("Coverage", name, coverage), covered))
    return Diagnosis(tuple(findings))


def _title(check: str, site: str, sites: Mapping[str, Any]) -> str:
    return check if len(sites) == 1 else f"{check} ({site})"


def _quantities(arrays: list[np.ndarray]) -> np.ndarray:
    """An even spread of those columns that vary."""
    columns = []
    for array in arrays:
        flat = array.reshape(*array.shape[:2], -1)
        (varying,) = np.nonzero(np.isfinite(flat).all((0, 1)) & (flat != flat[:1, :1]).any((0, 1)))
        count = min(len(varying), _MOST_QUANTITIES)
        columns.append(flat[..., varying[np.arange(count) * len(varying) // max(count, 1)]])
    return np.concatenate(columns, axis=-1)


def _rhat(rhat: np.ndarray, chains: int) -> Finding:
    if chains == 1:
        text = "One chain cannot show whether others would agree with it."
        return Finding("R-hat", "note", None, text, "num_chains=4.")
    worst = float(np.max(np.nan_to_num(rhat, nan=np.inf, posinf=np.inf)))
    text = (
        f"worst {worst:.3f}, median {np.median(rhat):.3f}, over {rhat.size} predictions and "
        "log-likelihoods."
    )
    if worst <= _LARGEST_RHAT:
        return Finding("R-hat", "ok", worst, f"The chains agree: {text}")
    if worst <= _LARGEST_WORST_RHAT and np.median(rhat) <= _LARGEST_RHAT:
        return Finding("R-hat", "note", worst, f"The chains mostly agree: {text}", "more draws.")
    advice = (
        "a longer warm-up and more draws. If they still differ, the chains sit in different "
        "modes: use more of them, or a smaller network or a tighter prior."
    )
    return Finding("R-hat", "bad", worst, f"The chains disagree: {text}", advice)


def _ess(ess: np.ndarray, total: int) -> Finding:
    least = float(np.nanmin(ess))
    text = (
        f"{total} draws are worth {least:.0f} independent ones for the worst prediction, and "
        f"{np.nanmedian(ess):.0f} for the median."
    )
    if least >= _SMALLEST_ESS:
        return Finding("ESS", "ok", least, text)
    advice = f"more draws, until the worst passes {_SMALLEST_ESS}; or more thinning."
    is_usable = least >= _SMALLEST_WORST_ESS and np.nanmedian(ess) >= _SMALLEST_ESS
    return Finding("ESS", "note" if is_usable else "bad", least, text, advice)


def has_a_tail(log_likelihood: np.ndarray) -> np.ndarray:
    """For each row: no Pareto shape fits a tail of equal values, as a stuck chain leaves."""
    ranked = np.sort(log_likelihood, axis=0)
    tail = int(min(len(ranked) / 5, 3 * math.sqrt(len(ranked))))
    return np.asarray(ranked[0] < ranked[max(tail - 1, 0)])


def _pareto(title: str, values: np.ndarray, efficiency: float, method: str) -> Finding:
    if not np.isfinite(values).all():
        text = "Some rows have a non-finite log-likelihood."
        return Finding(title, "bad", math.inf, text, "a likelihood with heavier tails.")
    varies, found = [], []
    count = math.prod(values.shape[:2])
    # ArviZ makes several copies in float64.
    for part in np.array_split(values, values.size // _MOST_AT_ONCE + 1, -1):
        varies.append(has_a_tail(part.reshape(count, -1)))
        if count >= FEWEST_DRAWS and varies[-1].any():
            found.append(leave_one_out(part[..., varies[-1]], efficiency))
    if not found:
        return Finding(title, "note", None, "There are too few distinct draws to estimate it.")
    shapes, limit = np.concatenate([own for _, own, _ in found]), found[0][2]
    count, worst = int((shapes > limit).sum()), float(np.nanmax(shapes))
    if not count:
        text = f"At most {worst:.2f}: no single row sways the fit, and LOO can be trusted"
        text += " as far as these draws match the posterior." if method in _WITHOUT_CHAINS else "."
        return Finding(title, "ok", worst, text)
    text = (
        f"{count} of {values.shape[-1]} rows exceed {limit:.2f} (worst {worst:.2f}): the fit leans "
        "on them, and LOO is unreliable there."
    )
    advice = "look for outliers; a Student-t likelihood or a tighter prior; a held-out set for LOO."
    if method == "variational":
        advice += " A guide that is far from the posterior also raises k: compare with NUTS."
    # A flexible network leans on some of its rows in the soundest of runs.
    return Finding(title, "note", worst, text, advice)


def _coverage(title: str, coverage: Coverage) -> Finding:
    share = float(coverage.inside.mean())
    margin = _COVERAGE_SLACK + 2.5 * math.sqrt(
        COVERAGE_MASS * (1 - COVERAGE_MASS) / coverage.inside.size
    )
    text = f"{COVERAGE_MASS:.0%} predictive intervals hold {share:.0%} of these targets"
    if share < COVERAGE_MASS - margin:
        advice = (
            "a longer fit; an inferred noise scale; a heavier-tailed or heteroscedastic likelihood."
        )
        return Finding(title, "bad", share, f"{text}: they are too narrow.", advice)
    # An interval over whole numbers or classes has to overshoot its mass.
    if share > COVERAGE_MASS + margin and not coverage.is_discrete:
        advice = "held-out rows, as training rows run high; then a longer fit, or less fixed noise."
        status: Any = "bad" if share > _FULL_COVERAGE else "note"
        return Finding(title, status, share, f"{text}: they may be too wide.", advice)
    return Finding(title, "ok", share, f"{text}.")
