"""Every exported name is in the API reference, explains its arguments and has a working example."""

import doctest
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import pyrobnn

PAGES = sorted((Path(__file__).parents[1] / "docs" / "reference" / "api").glob("*.md"))
ENTRY = r"(?m)^::: (\S+)\n(?: +options: \{members: \[([^\]]*)\])?"
ENTRIES = [
    pytest.param(path, re.findall(r"\w+", members), id=f"{page.stem}-{path}")
    for page in PAGES
    for path, members in re.findall(ENTRY, page.read_text())
]
# Users receive these, and do not construct them.
RESULTS = {
    *("Comparison", "Diagnosis", "Estimate", "History", "Inputs", "NonFiniteError", "Parameter"),
    *("ProductMatrix", "PyrobnnWarning", "Ranking", "Reliability", "RiskCoverage", "Selection"),
    *("ShiftResponse", "TemperatureSweep", "WeightAnalysis", "WeightFit", "LearnedPrior"),
    *("Posterior", "Prediction"),
}


def exported(module):
    for found in (getattr(module, name) for name in module.__all__):
        yield from exported(found) if inspect.ismodule(found) else [found]


def listed(docstring, section):
    body = re.search(rf"(?m)^{section}:\n((?:(?:    .*)?\n)*)", docstring + "\n")
    return re.findall(r"(?m)^    \**(\w+)(?: \(.*?\))?:", body[1]) if body else []


def assert_explains_its_call(function, docstring, returns=True):
    signature = inspect.signature(function)
    arguments = [name for name in signature.parameters if name not in ("self", "cls")]
    assert listed(docstring, "Args") == arguments, function
    if returns and signature.return_annotation not in (None, "None"):
        assert "\nReturns:\n" in docstring, function


def test_the_reference_has_every_exported_name():
    shown = {resolve_name(entry.values[0]) for entry in ENTRIES}
    modules = pyrobnn, pyrobnn.estimators, pytest.importorskip("pyrobnn.botorch")
    assert not {found for module in modules for found in exported(module)} - shown


@pytest.mark.parametrize(("path", "members"), ENTRIES)
def test_the_docstring_is_complete(path, members):
    found = resolve_name(path)
    docstring = inspect.cleandoc(found.__doc__)
    if not inspect.isclass(found):
        assert_explains_its_call(found, docstring)
    elif found.__name__ not in RESULTS:
        assert ">>>" in docstring
        if hasattr(found, "_fields"):
            assert listed(docstring, "Attributes") == [*found._fields]
        elif getattr(found.__init__, "__module__", "").startswith("pyrobnn"):
            assert_explains_its_call(found.__init__, docstring, returns=False)
    for member in (getattr(found, name) for name in members):
        assert inspect.getdoc(member), member
        if inspect.isroutine(member):
            assert_explains_its_call(member, inspect.getdoc(member))


@pytest.mark.manual
@pytest.mark.parametrize(("path", "members"), ENTRIES)
def test_the_examples_give_what_they_show(path, members, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = resolve_name(path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for owner in (found, *(getattr(found, name) for name in members)):
        text = inspect.getdoc(owner)
        runner.run(doctest.DocTestParser().get_doctest(text, {}, path, None, 0))
    assert not runner.failures
