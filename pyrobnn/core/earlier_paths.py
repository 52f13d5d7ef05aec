"""Pickles of models, guides and estimators name classes by the module that they had then."""

import sys
from importlib import import_module

_MOVES = (
    ("pyrobnn", "pyrobnn.core", "calls data"),
    ("pyrobnn", "pyrobnn.primitives", "layer_rules masking sites"),
    ("pyrobnn.engine", "pyrobnn.target", "enumeration frozen initial_values layout structure"),
    ("pyrobnn.posterior", "pyrobnn.posterior.methods", "attention laplace layer_sources"),
)


def register() -> None:
    for earlier, present, names in _MOVES:
        for name in names.split():
            sys.modules[f"{earlier}.{name}"] = import_module(f"{present}.{name}")
    rules = vars(sys.modules["pyrobnn.layer_rules"])
    rules["Reach"] = rules["RuleCoverage"]
