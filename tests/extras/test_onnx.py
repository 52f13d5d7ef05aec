"""Exported files, in a process that cannot import Pyro."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyrobnn.estimators import BNNClassifier, BNNRegressor
from tests.serving.posteriors import BUILDERS, built, expected
from tests.test_project import run

pytestmark = pytest.mark.extras

SERVER = """
import sys
sys.modules["pyro"] = sys.modules["pyrobnn"] = None
import onnxruntime, torch
from torch.testing import assert_close

session = onnxruntime.InferenceSession("model.onnx")
modules = torch.export.load("model.pt2").module(), torch.load("model.pt", weights_only=False)
for inputs, wanted in torch.load("cases.pt"):
    for module in modules:
        assert_close(module(*inputs), wanted, rtol=1e-4, atol=1e-4)
    feed = {own.name: value.numpy() for own, value in zip(session.get_inputs(), inputs)}
    found = dict(zip(wanted, map(torch.from_numpy, session.run(list(wanted), feed))))
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
print("served")
"""


def serve(module, cases, folder):
    example = cases[-1][0]
    rows = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    program = torch.export.export(module, example, dynamic_shapes=rows)
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, f=folder / "model.onnx", output_names=list(cases[0][1]))
    torch.save(module, folder / "model.pt")
    torch.save(cases, folder / "cases.pt")
    assert "served" in run("-c", SERVER, cwd=folder)


@pytest.mark.parametrize(
    "name",
    [n for n in BUILDERS if n not in ("swag", "pbp", "matrix", "inducing", "mixture", "mcmc")],
)
def test_an_exported_posterior_predicts_for_any_number_of_rows(name, tmp_path):
    posterior, inputs = built(name)
    cases = [
        (own, expected(posterior, own, num_samples=5, seed=0)) for own in map(inputs, (1, 33, 8))
    ]
    serve(posterior.as_module(5, 0), cases, tmp_path)


@pytest.mark.parametrize("noise", ["varying", "mixture", "default", None])
def test_an_exported_estimator_takes_the_table_and_answers_in_its_units(noise, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(60) < 0.1, np.nan, 1e4 + rng.normal(size=60)),
            "wood": rng.choice(["ash", "elm", "oak"], 60),
            "felled": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=60), "s"),
        }
    )
    options = {"effort": 0.02, "random_state": 0, "compile": False}
    y = 500 + 20 * (table.wood == "elm") + rng.normal(size=60)
    estimator = BNNRegressor(4, noise=noise, **options) if noise else BNNClassifier(4, **options)
    if noise == "default":
        estimator = BNNRegressor(noise="mixture", **options | {"effort": 0.001})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyrobnn.estimators.noise.misfit", lambda *_: None)  # the fit is very short
        estimator.fit(table, y if noise else table.wood)
    module, cases = estimator.as_module(), []
    for rows in (table[:1], table, table[:7]):
        x, prediction = torch.tensor(estimator.as_numbers(rows)), estimator.predict_dist(rows)
        cases.append(((x,), {name: getattr(prediction, name) for name in module(x)}))
    serve(module, cases, tmp_path)
