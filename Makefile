PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin

.PHONY: test test-slow test-manual test-programs test-native test-devices test-sklearn test-extras test-pretrained lint docs demo test-arviz1 bench clean

test: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not (slow or manual or programs or native or devices or sklearn or extras or pretrained)"

test-slow: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

test-manual: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m manual

test-programs: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m programs

# These wait for a compiler. Some need GCC and its sanitizers.
test-native: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m native

# These build a stand-in for an accelerator, with g++.
test-devices: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m devices

test-sklearn: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m sklearn

# With BoTorch, Lightning, peft and ONNX Runtime.
test-extras: .venv/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m extras

# This downloads 50 MB of weights.
test-pretrained: .venv/.installed
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[pretrained]"
	$(BIN)/python -m pytest -q -m pretrained tests/test_project.py

# The site goes to output/site. A broken link or name, or an error in a tutorial, fails the build.
docs: .venv/.installed
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[docs]"
	MPLBACKEND=Agg $(BIN)/python -m zensical build --clean --strict
	! grep -rlF 'Traceback (most recent call last)' output/site/tutorials
	! grep -rlE 'id="pyrobnn[a-zA-Z.]*\._' output/site/reference

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p pyrobnn
	$(BIN)/lint-imports

demo: .venv/.installed
	$(BIN)/python examples/demo.py

# ArviZ 1.x needs Python 3.12. The code that talks to it needs no torch.
test-arviz1: .venv-arviz1/.installed
	.venv-arviz1/bin/python -m pytest -q -c /dev/null --rootdir . --noconftest tests/diagnostics

# Finished rows are kept in output/benchmarks; delete it to measure again.
bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks.speed

.venv-bench/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install -q -c constraints.txt -e ".[bench]"
	touch $@

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@

.venv-arviz1/.installed: Makefile
	$(PYTHON312) -m venv .venv-arviz1
	.venv-arviz1/bin/python -m pip install -q "arviz[h5netcdf]==1.3.0" h5py pytest
	touch $@

clean:
	rm -rf .venv .venv-* build dist output *.egg-info
