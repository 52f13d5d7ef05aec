"""What earlier programs and files rely on."""

import json
import pickle

import numpy as np
import pytest

from tests.released import runs, signatures


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_seeded_run_gives_what_it_has_always_given(name):
    expected = json.loads(runs.FILE.read_text())[name]
    assert runs.result_of(name) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_every_released_parameter_keeps_its_name_and_its_place():
    present = {name: signatures.parameters(value) for name, value in signatures.exported()}
    for name, line in json.loads(signatures.FILE.read_text()).items():
        old, new = line.split(), present[name]
        positional = [p for p in old if not p.endswith("=") and not p.startswith("*")]
        assert new[: len(positional)] == positional, name
        for keyword in (p for p in old if p.endswith("=")):
            assert {keyword, keyword[:-1]} & set(new), f"{name} has lost {keyword}"


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_a_pickled_estimator_of_the_first_release_predicts_as_it_did(name):
    path = runs.FILE.with_name(f"v1-{name}.pickle")
    estimator, rows, expected = pickle.loads(path.read_bytes())
    predict = getattr(estimator, "predict_proba", estimator.predict)
    np.testing.assert_allclose(predict(rows), expected, rtol=1e-6)
    assert len(estimator.fit(np.tile(rows, (4, 1)), [0, 1, 1] * 4).predict(rows)) == 3
