"""The parameters of all that is exported. `python -m tests.released.signatures` writes them."""

import inspect
import json
from pathlib import Path

import pyrobnn

FILE = Path(__file__).parents[1] / "files" / "signatures.json"


def exported(module=pyrobnn):
    for name in [*module.__all__, *(["estimators"] if module is pyrobnn else [])]:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exported(value)
        elif callable(value):
            yield f"{module.__name__}.{name}", value
            for verb in ("fit", "run", "extend", "step", "posterior", "predict", "save", "load"):
                if inspect.isclass(value) and inspect.isfunction(getattr(value, verb, None)):
                    yield f"{module.__name__}.{name}.{verb}", getattr(value, verb)


def parameters(function):
    """Positional ones by name, `*name` and `**name` as in Python, and keywords as `name=`."""
    shapes = {"VAR_POSITIONAL": "*{}", "VAR_KEYWORD": "**{}", "KEYWORD_ONLY": "{}="}
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception's
        return []
    return [shapes.get(p.kind.name, "{}").format(p.name) for p in found]


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(" ".join(parameters(value)))}' for name, value in exported())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
