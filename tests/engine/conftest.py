import pytest

from pyrobnn.engine import program


@pytest.fixture
def no_compiler_needed(monkeypatch):
    """`compile=True` records at once as usual, and the interpreter stands in for native code."""
    monkeypatch.setattr(program, "native_code", lambda graph, args: graph.interpreted(args))
