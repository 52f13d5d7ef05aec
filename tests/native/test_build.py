"""The cache of compiled code, and what happens without a compiler."""

import importlib.util
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pyrobnn import SVI, PyrobnnWarning
from pyrobnn.engine import backends, program
from pyrobnn.guides import AutoMeanField
from pyrobnn.native import build, emit
from tests.problems import ONE_WEIGHT

SOURCE = "int answer(void) { return %d; }"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a folder; $(with) 'odd' text"
    monkeypatch.setenv("PYROBNN_CACHE", str(folder))
    monkeypatch.setattr(backends, "_kept", {})
    program._warn_once.cache_clear()
    return folder


def test_code_is_built_once_by_content_in_a_private_folder(cache, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda n: build.library(SOURCE % n).answer(), [1, 1, 1, 2])
    assert (list(answers), len(list(cache.iterdir()))) == ([1, 1, 1, 2], 2)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())} == {0o700}
    monkeypatch.setattr(build, "_compile", None)
    assert build.library(SOURCE % 2).answer() == 2


def test_a_damaged_library_is_built_again(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(build.ctypes, "CDLL", str)  # a file that is loaded must not be cut
        build.library(SOURCE % 3)
    (path,) = cache.iterdir()
    path.write_bytes(path.read_bytes()[:5000])
    assert build.library(SOURCE % 3).answer() == 3


def losses(compile):
    torch.manual_seed(0)
    model = ONE_WEIGHT.model()
    svi = SVI(model, AutoMeanField(model), compile=compile)
    return svi.fit(*ONE_WEIGHT.data, num_steps=5, progress=False).losses, svi.explain_route()


def share(cache, _):
    cache.mkdir()
    cache.chmod(0o777)


def hide_compilers(cache, monkeypatch):
    monkeypatch.setenv("PATH", str(cache))
    monkeypatch.delenv("CC", raising=False)
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *p: (n != "ziglang" and find(n, *p)) or None
    )


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (share, "others can write to the cache"),
        (lambda cache, _: cache.write_text(""), "the cache cannot be used"),
        (hide_compilers, "there is no C compiler"),
        (lambda _, patch: patch.setenv("CC", "no-such-compiler"), "CC names 'no-such-compiler'"),
        (lambda _, patch: patch.setenv("CC", "false"), "the C compiler failed"),
    ],
)
def test_without_native_code_there_is_one_warning_and_the_graph_runs(
    cache, monkeypatch, spoil, reason
):
    expected, _ = losses(False)
    spoil(cache, monkeypatch)
    with pytest.warns(PyrobnnWarning, match=reason) as caught:
        (found, explanation), _ = losses(True), losses(True)
    assert [w.category for w in caught].count(PyrobnnWarning) == 1
    assert explanation.startswith("It ran as a recorded graph, because")
    assert reason in explanation
    assert found == pytest.approx(expected, rel=1e-5)


def test_code_that_writes_something_else_is_never_used(monkeypatch):
    total, right = torch.zeros(3), emit.expression
    monkeypatch.setattr(emit, "expression", lambda *given: right(*given).replace(" - ", " + "))
    with pytest.warns(PyrobnnWarning, match="gave another result"):
        program.Program("It", [], True).prepare(
            lambda x: (total.sub_(x), 2 * x)[1:], [torch.ones(3)]
        )


def test_a_kink_at_which_rounding_decides_is_not_taken_for_a_fault():
    def gradient(weights):
        """Each output is zero but for rounding."""
        outputs = (
            rows @ weights.T - torch.einsum("rk,uk->ru", rows.double(), start.double()).float()
        )
        return ((outputs > 0).float().T @ rows,)

    rows, start = torch.randn(300, 33), torch.randn(7, 33)
    assert program.Program("It", [], True).in_c(gradient, [start.clone()])


def test_code_that_gives_another_result_is_never_used(monkeypatch):
    expected, _ = losses(False)
    right = emit.expression
    monkeypatch.setattr(emit, "expression", lambda *given: right(*given).replace(" - ", " + "))
    with pytest.warns(PyrobnnWarning, match="gave another result"):
        found, _ = losses(True)
    assert found == pytest.approx(expected, rel=1e-5)
