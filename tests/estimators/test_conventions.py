"""scikit-learn's own checks, of the default method in a short run."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from pyrobnn.estimators import BNNClassifier, BNNRegressor


@pytest.mark.sklearn
@pytest.mark.filterwarnings("ignore:On the training rows")  # of runs this short
@parametrize_with_checks([kind(8, effort=0.03) for kind in (BNNRegressor, BNNClassifier)])
def test_the_estimator_passes(estimator, check):
    check(estimator)
