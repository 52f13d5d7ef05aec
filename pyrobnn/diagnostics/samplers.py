"""What a sampler's own statistics say about it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pyrobnn.diagnostics.arviz_versions import Arrays, ess_and_rhat
from pyrobnn.diagnostics.findings import Finding

_LEAST_ACCEPTANCE, _LEAST_GIBBS_ACCEPTANCE = 0.1, 0.9
_TEMPERATURE_SLACK, _STANDARD_ERRORS, _USELESS_ERROR = 0.1, 4, 0.25  # shares of T
_ENERGY_SLACK, _UNBIASED_ENERGY_VARIANCE = 20, 1e-3
_FEWEST_DRAWS = 10
_RARE_DIVERGENCES = 0.005


def sampler_findings(stats: Arrays, settings: Mapping[str, Any]) -> Iterator[Finding]:
    if "diverging" in stats:
        yield _divergences(stats["diverging"], "energy_error" in stats)
    if "tree_depth" in stats and "max_tree_depth" in settings:
        share = float(np.mean(stats["tree_depth"] >= settings["max_tree_depth"]))
        if share > 0.1:
            text = (
                f"{share:.0%} of trees reached max_tree_depth, which slows mixing but adds no bias."
            )
            yield Finding("Tree depth", "note", share, text)
    yield from _acceptance(stats)
    if settings.get("unadjusted"):
        text = (
            "No step is ever rejected, so the draws carry a bias that more of them do not remove."
        )
        advice = "half the step size, to see whether the predictions change."
        yield Finding("Bias", "note", None, text, advice)
    if "energy_variance" in stats:
        yield _energy_error(stats["energy_variance"], settings["energy_variance"])
    temperature = settings.get("temperature", 1)
    for kind in ("kinetic", "configurational"):
        readings = {n: v for n, v in stats.items() if n.startswith(f"{kind}_temperature")}
        if readings and next(iter(readings.values())).shape[1] >= _FEWEST_DRAWS:
            yield _temperature(kind, readings, temperature)
    if temperature != 1:
        text = "The draws are tempered, so leave-one-out estimates from them are approximate."
        yield Finding("Temperature", "note", temperature, text)


def _divergences(flags: np.ndarray, is_microcanonical: bool) -> Finding:
    count, total = int(flags.sum()), flags.size
    if not count:
        return Finding("Divergences", "ok", 0, f"None on the way to {total} draws.")
    smaller_step = (
        "a lower energy_variance"
        if is_microcanonical
        else "a higher target_accept_prob, such as 0.95, or a smaller given step_size"
    )
    advice = f"{smaller_step}; a smooth activation; a non-centred form of a hierarchical prior."
    text = f"The way to {count} of {total} draws diverged, so they may be biased."
    is_rare = count <= _RARE_DIVERGENCES * total
    return Finding("Divergences", "note" if is_rare else "bad", count, text, advice)


def _energy_error(variances: np.ndarray, target: float) -> Finding:
    worst = float(variances.mean(1).max())
    text = (
        f"Its variance per dimension is {worst:.2g} in the worst chain; the aim was {target:.2g}."
    )
    if worst > _ENERGY_SLACK * target:
        advice = "a longer warm-up, as the chain has moved to where its step is too long."
        return Finding("Energy error", "bad", worst, text, advice)
    if target > _UNBIASED_ENERGY_VARIANCE:
        return Finding("Energy error", "note", worst, f"{text} That trades accuracy for speed.")
    return Finding("Energy error", "ok", worst, text)


def _acceptance(stats: Arrays) -> Iterator[Finding]:
    """The worst chain counts: one that is stuck hides in the mean."""
    for name, rates in stats.items():
        worst, (kind, _, site) = float(rates.mean(1).min()), name.partition(".")
        if kind == "acceptance_rate" and worst < _LEAST_ACCEPTANCE:
            text = f"One chain accepts only {worst:.1%} of its proposals."
            advice = "a smaller step_size, or a longer warm-up to tune it."
            yield Finding("Acceptance", "bad", worst, text, advice)
        elif kind == "gibbs_acceptance_rate" and worst < _LEAST_GIBBS_ACCEPTANCE:
            text = f"One chain accepts only {worst:.1%} of the Gibbs draws of this block."
            advice = "float64, which a sharp conditional needs; or leave the block to the kernel."
            yield Finding(f"Acceptance ({site})", "bad", worst, text, advice)


def _temperature(kind: str, readings: Arrays, temperature: float) -> Finding:
    """At equilibrium each reading has mean T, over all sites and in each (Wenzel et al. 2020)."""
    names, title = sorted(readings), f"{kind.capitalize()} temperature"
    ratios = np.stack([readings[name] for name in names], -1).astype(float) / temperature
    means = ratios.mean((0, 1))
    ess = np.nan_to_num(ess_and_rhat(ratios)[0], nan=1.0).clip(1, ratios[..., 0].size)
    errors = ratios.std((0, 1)) / np.sqrt(ess)
    excess = np.nan_to_num(
        abs(means - 1) - _TEMPERATURE_SLACK - _STANDARD_ERRORS * errors, nan=np.inf
    )
    value, worst = float(means[0] * temperature), int(excess.argmax())
    text = f"{value:.3g} ± {errors[0] * temperature:.2g}, against a target of {temperature:g}"
    if excess[worst] > 0:
        if worst:
            text += (
                f"; at {names[worst].partition('.')[2]!r} it is {means[worst] * temperature:.3g}"
            )
        if means[worst] > 1:
            advice = "a smaller step size, a larger batch or a preconditioner; or a longer warm-up."
        else:
            advice = "a longer warm-up, since the chain may not have spread out yet."
        side = "hot" if means[worst] > 1 else "cold"
        return Finding(title, "bad", value, f"The chains are too {side}: {text}.", advice)
    if errors[0] > _USELESS_ERROR:
        return Finding(title, "note", value, f"{text}, which is too noisy to judge.", "more draws.")
    return Finding(title, "ok", value, f"{text}.")
