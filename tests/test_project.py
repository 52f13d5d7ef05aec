"""The package as it is shipped, and the code in its manual."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
SOURCES = [path for room in ("pyrobnn", "models", "guides") for path in (ROOT / room).rglob("*.py")]
SOURCES = sorted({path.resolve() for path in SOURCES})


def run(*command, cwd, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    child = subprocess.run(
        [sys.executable, *command], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr[-3000:]
    assert "PyrobnnWarning" not in child.stderr
    return child.stdout


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def wheel_from(checkout):
    run("-m", "build", "--no-isolation", cwd=checkout)  # the sdist, then the wheel from that
    (wheel,) = (checkout / "dist").glob("*.whl")
    return wheel


def git_url_of(checkout):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ["init"], ["add", "."], ["commit", "-m", "A copy"]:
        subprocess.run([*git, *command], cwd=checkout, check=True, capture_output=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.manual
@pytest.mark.parametrize("source", [wheel_from, git_url_of])
def test_an_installed_package_holds_every_module_and_runs_the_readme(source, tmp_path):
    copy, installed = tmp_path / "checkout", tmp_path / "installed"
    leftovers = shutil.ignore_patterns(".*", "output", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=leftovers)
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"
    run("-m", "pip", "install", *options, "--target", installed, source(copy), cwd=tmp_path)
    files = {path.relative_to(installed) for path in installed.rglob("*") if path.is_file()}
    names = {path.as_posix() for path in files if "dist-info" not in path.parts[0]}
    modules = {
        "pyrobnn/" + path.relative_to(ROOT).as_posix().removeprefix("pyrobnn/") for path in SOURCES
    }
    fixed_c = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("pyrobnn/native/*.c")}
    assert names == modules | fixed_c | {"pyrobnn/py.typed"}
    (tmp_path / "models.py").write_text("raise ImportError('a user has a models.py too')")
    readme = code_in(ROOT / "README.md")
    program = f"import torch\ntorch.manual_seed(0)\n{readme}\nprint(pyrobnn.models.__file__)"
    output = run("-c", program, cwd=tmp_path, PYTHONPATH=str(installed))
    assert str(installed) in output
    assert float(re.search(r"elpd_loo +(\S+)", output)[1]) > 30  # the truth gets 57 ± 8


def number_after(label, output):
    return float(re.search(rf"{label}'?: (-?[\d.]+)", output)[1])


def only_gaussian_processes_doubt_far_away(output):
    table = {name: row for name, *row in re.findall(r"(\w+): \D+(\S+),\D+(\S+) \D+(\S+)", output)}
    return len(table) == 4 and all(
        float(accuracy) > 0.93 and (float(far) > float(near) + 0.3) == ("SNGP" in name)
        for name, (accuracy, near, far) in table.items()
    )


EXAMPLES = {
    "regression": lambda out: number_after("rmse", out) < 0.15,
    "classification": lambda out: (
        number_after("accuracy", out) > 0.93 and number_after("digits", out) > 0.8
    ),
    "hand_written": lambda out: number_after("sds", out) < 4,
    "bandit": lambda out: (
        number_after("learned prior", out) < number_after("default prior", out) / 2
    ),
    "two_moons": only_gaussian_processes_doubt_far_away,
    "compare_priors": lambda out: re.search(r"^Cauchy +0 ", out, re.MULTILINE),
}


@pytest.mark.manual
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_gets_its_answer(name, tmp_path):
    output = run(ROOT / "examples" / f"{name}.py", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert EXAMPLES[name](output), output


@pytest.mark.pretrained
def test_a_pretrained_model_keeps_its_accuracy(tmp_path):
    script = ROOT / "examples" / "pretrained_resnet.py"
    output = run(script, "digits", cwd=tmp_path, PYTHONPATH=str(ROOT))
    before, *after = map(float, re.findall(r"accuracy ([\d.]+)", output))
    assert before > 0.7, output  # guessing gets 0.1
    assert min(after) >= before - 0.02, output


@pytest.mark.manual
def test_a_method_of_each_family_in_the_picture_fits_its_data(tmp_path):
    names = ["MCLMC", "dropout", "noisy K-FAC", "HetSNGP", "evidential", "repulsive, functions"]
    script = ROOT / "examples" / "every_method.py"
    output = run(script, *names, cwd=tmp_path, PYTHONPATH=str(ROOT), MPLBACKEND="Agg")
    # The true curve and noise would score 0.48, and the best straight line -0.3.
    assert all(float(re.search(rf"{name} +(\S+)", output)[1]) > 0.2 for name in names), output


@pytest.mark.manual
@pytest.mark.parametrize(
    "page",
    [page for page in sorted(ROOT.glob("docs/**/*.md")) if code_in(page)],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_the_code_of_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(code_in(page), names)
    assert "pyrobnn" in names


def test_the_extras_are_imported_only_when_they_are_used(tmp_path):
    program = "import sys, pyrobnn; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = run("-c", program, cwd=tmp_path, PYTHONPATH=str(ROOT)).split()
    assert "pyro" in loaded
    assert not {"botorch", "lightning", "peft", "transformers", "onnx", "sklearn"} & {*loaded}


def test_no_private_name_of_pyro_or_arviz_is_imported():
    imported = []
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported += [
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
            ]
    theirs = [name for name in imported if re.match(r"(pyro|arviz)\b", name)]
    assert theirs
    assert not [name for name in theirs if "._" in name]


@pytest.mark.parametrize(
    ("package", "tested", "untested"),
    [
        ("torch", ["2.13.0", "2.13.1"], ["2.12.1", "2.14.0"]),
        ("pyro-ppl", ["1.9.1", "1.9.2"], ["1.9.0", "1.9.3"]),
        ("arviz", ["0.23.4", "1.3.0"], ["0.23.3", "1.4"]),
    ],
)
def test_only_tested_ranges_of_torch_pyro_and_arviz_are_declared(package, tested, untested):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = [r.specifier for r in map(Requirement, listed) if r.name == package]
    assert list(allowed.filter(tested + untested)) == tested
