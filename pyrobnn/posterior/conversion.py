"""The contents of a posterior, from a guide, from Pyro's MCMC, from bare draws or from none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyrobnn.core import data
from pyrobnn.core.calls import Call, Model, declared_targets, positional_parameters
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.core.threads import exclusive
from pyrobnn.engine.program import audit_programs_of
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.likelihoods import Likelihood
from pyrobnn.posterior import pieces
from pyrobnn.posterior.evaluator import Evaluator
from pyrobnn.posterior.methods.from_guides import are_rows_held_out, fit_summary, guide_source
from pyrobnn.posterior.plan import Redraw, Training
from pyrobnn.posterior.sources import NoSites, Source, StoredDraws
from pyrobnn.posterior.storage import Contents
from pyrobnn.target.frozen import FrozenModel, ModelState
from pyrobnn.target.loaders import holds_loader
from pyrobnn.target.structure import Outline, inspect_model, prepare

Arguments = tuple[Any, ...]


@exclusive
def guide_contents(
    model: Model, guide: Any, args: Arguments, kwargs: dict[str, Any], num_samples: int
) -> Contents:
    parts = guide.modules() if isinstance(guide, nn.Module) else ()
    reads_data = any(hasattr(part, "see_training_data") for part in parts)
    args, kwargs = _as_arrays(model, args, kwargs, reads_data and not are_rows_held_out())
    call = Call.padded(model if isinstance(guide, AutoGuide) else guide, args, kwargs)
    outline = _outline(model, args, kwargs)
    if outline is not None:
        call = prepare(model, call)
    elif getattr(guide, "model", None) is model:
        outline = getattr(guide, "outline", None)
    audit_programs_of(guide)
    source = guide_source(guide, call, num_samples)
    ignored = list(guide.parameters()) if isinstance(guide, nn.Module) else []
    method = "point" if isinstance(source, NoSites) else "variational"
    contents = _contents(model, source, outline, method, ignored)
    contents = replace(contents, settings=fit_summary(guide))
    has_data = bool(args or kwargs or not positional_parameters(model)) and not are_rows_held_out()
    return _completed(model, contents, outline, args, kwargs, num_samples) if has_data else contents


def sampled_model(kernel: Any) -> Model:
    model: Model | None = getattr(kernel, "target", getattr(kernel, "model", None))
    if model is None:
        raise ValueError("The kernel has no model, so its draws cannot predict; use from_samples.")
    return model


@exclusive
def mcmc_contents(mcmc: Any, args: Arguments, kwargs: dict[str, Any]) -> Contents:
    model = sampled_model(mcmc.kernel)
    try:
        samples = mcmc.get_samples(group_by_chain=True)
    except (AttributeError, TypeError) as error:
        raise ValueError("The MCMC has no draws yet; call run first.") from error
    contents = sample_contents(model, samples, True, args, kwargs)
    outline = getattr(mcmc.kernel, "outline", None)
    if outline is not None:
        contents = _contents(model, contents.source, outline, "mcmc", [])
    settings = getattr(mcmc.kernel, "settings", {})
    return replace(contents, method="mcmc", sample_stats=_sample_stats(mcmc), settings=settings)


def _sample_stats(mcmc: Any) -> dict[str, Tensor]:
    if mcmc.num_samples < 4:  # Pyro gives no diagnostics for fewer
        return {}
    diagnostics = mcmc.diagnostics()
    chains = [f"chain {index}" for index in range(mcmc.num_chains)]
    if "sample_stats" in diagnostics:
        by_chain = [diagnostics["sample_stats"][chain] for chain in chains]
        return {name: torch.tensor([stats[name] for stats in by_chain]) for name in by_chain[0]}
    if "divergences" not in diagnostics:
        return {}
    diverging = torch.zeros(mcmc.num_chains, mcmc.num_samples, dtype=torch.bool)
    for index, chain in enumerate(chains):
        diverging[index, diagnostics["divergences"][chain]] = True
    return {"diverging": diverging}


@exclusive
def sample_contents(
    model: Model,
    samples: Mapping[str, Any],
    group_by_chain: bool,
    args: Arguments,
    kwargs: dict[str, Any],
) -> Contents:
    args, kwargs = _as_arrays(model, args, kwargs)
    outline = _outline(model, args, kwargs)
    targets = (*declared_targets(model), *(outline.observed if outline else ()))
    tensor_format = data.TensorFormat.of_modules(reachable_modules(model).values())
    leading = 2 if group_by_chain else 1
    draws = {}
    for name, given in samples.items():
        if name not in targets:
            value = data.as_tensor(given, f"samples[{name!r}]").detach()
            if tensor_format is None and not isinstance(given, Tensor):
                value = data.TensorFormat.default().tensor(value, name)
            draws[name] = (tensor_format.tensor(value, name) if tensor_format else value).clone()
    data.check_values(draws, "samples")
    sizes = {name: tuple(value.shape[:leading]) for name, value in draws.items()}
    if len(set(sizes.values())) != 1 or len(next(iter(sizes.values()))) != leading:
        axes = "(chains, draws)" if group_by_chain else "draws"
        raise ValueError(f"Every site needs the same leading {axes}; got {sizes}.")
    source = StoredDraws(draws if group_by_chain else {n: v[None] for n, v in draws.items()})
    return _completed(
        model, _contents(model, source, outline, "samples", []), outline, args, kwargs
    )


@exclusive
def model_contents(model: Model, args: Arguments, kwargs: dict[str, Any]) -> Contents:
    for module in reachable_modules(model).values():
        for layer in module.modules():
            if getattr(layer, "random_sites", None):
                raise ValueError(
                    f"The model has the latent sites {layer.random_sites}, so it needs inference. "
                    "To keep a trained network as it is, wrap it with only=[]."
                )
            if isinstance(layer, Likelihood) and (unknown := layer.latents(torch.zeros(()))):
                raise ValueError(
                    f"The likelihood's {' and '.join(unknown)} would need inference. Give it as a "
                    "number, as in likelihoods.Gaussian(0.3)."
                )
    return _contents(
        model, NoSites(), _outline(model, *_as_arrays(model, args, kwargs)), "point", []
    )


def completed(
    model: Model, contents: Contents, call: Call, names: Sequence[str], count: int = 1000
) -> Contents:
    """With draws of the sites `names`, which the fit summed out, given the data of `call`.

    A distribution is replaced by `count` draws. The result is the same each time.
    """
    source = contents.source
    names = tuple(name for name in names if name not in source.example())
    if not names:
        return contents
    training = Training(contents.observed, contents.row_checksums)
    evaluator = Evaluator(FrozenModel(model, contents.state), source.example(), training)
    count = source.size if isinstance(source, StoredDraws) and source.size else count
    with seeded(0):
        blocks = list(source.blocks(count))
        found = evaluator.run(call, blocks, count, (), redraw=Redraw(inferred=names)).outputs
    draws = data.join(torch.cat, blocks) | {name: found[name] for name in names}
    by_chain = {name: value.unflatten(0, (source.chains, -1)) for name, value in draws.items()}
    return replace(contents, source=StoredDraws(by_chain))


def _completed(
    model: Model, contents: Contents, outline: Outline | None, args: Any, kwargs: Any, *count: int
) -> Contents:
    if outline is None or not outline.shared_discrete:
        return contents
    call = prepare(model, Call.padded(model, args, kwargs))
    return completed(model, contents, call, outline.shared_discrete, *count)


def _as_arrays(
    model: Model, args: Arguments, kwargs: dict[str, Any], needs_all: bool = False
) -> tuple[Arguments, dict[str, Any]]:
    """A loader's first batch shows the model's sites, unless something must be learned from all."""
    if not holds_loader(args):
        return args, kwargs
    call = Call.of_batch(model, next(pieces.batches(args[0])), kwargs)
    outline = _outline(model, call.args, call.kwargs)
    if needs_all or (outline and outline.shared_discrete):
        call = pieces.gathered(model, args[0])
    return call.args, call.kwargs | kwargs


def _outline(model: Model, args: Arguments, kwargs: dict[str, Any]) -> Outline | None:
    if not args and not kwargs:
        return None
    with forked_random_state():
        return inspect_model(model, prepare(model, Call.padded(model, args, kwargs))).outline


def _contents(
    model: Model, source: Source, outline: Outline | None, method: str, ignored: list[Any]
) -> Contents:
    for module in reachable_modules(model).values():
        for owner in module.modules():
            getattr(owner, "take_loaded", lambda: None)()
    state = ModelState.capture(model, outline.param_names if outline else None, ignored)
    return Contents.of(model, outline, state, source, method)
