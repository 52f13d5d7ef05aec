"""scikit-learn's own checks, in short runs."""

import pytest
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks

from pyrobnn.estimators import BNNClassifier, BNNRegressor


@pytest.mark.sklearn
@pytest.mark.filterwarnings("ignore:On the training rows")  # of runs this short
@parametrize_with_checks([kind(8, effort=0.03) for kind in (BNNRegressor, BNNClassifier)])
def test_the_estimator_passes(estimator, check):
    check(estimator)


# The default has a network and a sampler of its own, and takes too long for all the checks.
OF_THE_DEFAULT = "weight", "partial_fit", "1sample", "1feature", "pickle", "idempotent"


@pytest.mark.sklearn
@pytest.mark.filterwarnings("ignore:On the training rows")
@pytest.mark.parametrize("kind", [BNNRegressor, BNNClassifier])
@pytest.mark.parametrize("topic", OF_THE_DEFAULT)
def test_the_default_passes(kind, topic):
    found = estimator_checks_generator(kind(effort=0.01))
    chosen = [
        (own, check) for own, check in found if topic in getattr(check, "func", check).__name__
    ]
    assert chosen
    for estimator, check in chosen:
        check(estimator)
