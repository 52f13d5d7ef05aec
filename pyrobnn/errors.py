"""The library's own exception and warning."""

import warnings


class NonFiniteError(FloatingPointError, RuntimeError):
    """A loss or a chain became NaN or infinite. The state from before `step` is kept."""

    def __init__(self, message: str, step: int | None = None, site: str | None = None) -> None:
        super().__init__(message)
        self.step = step
        self.site = site


class NotFittedError(ValueError, RuntimeError):
    """A fitter was asked for a result before it had run."""


class PyrobnnWarning(UserWarning):
    """Something ran, but perhaps not as its caller meant."""


def warn(message: str) -> None:
    warnings.warn(message, PyrobnnWarning, stacklevel=3)
