"""The exceptions and the warning that pyrobnn defines."""

import warnings


class NonFiniteError(FloatingPointError, RuntimeError):
    """Raised when a loss, a gradient, an update or a chain's state becomes NaN or infinite.

    The fitter or sampler keeps the state that it had before the failing step. The usual remedies
    are a lower learning rate or step size, and standardised data. It is a subclass of both
    `FloatingPointError` and `RuntimeError`.

    Attributes:
        step: The step that failed, counted from 0, or None if it is not known.
        site: The name of the sample site that caused the failure, or None if it is not known.
    """

    def __init__(self, message: str, step: int | None = None, site: str | None = None) -> None:
        super().__init__(message)
        self.step = step
        self.site = site


class NotFittedError(ValueError, RuntimeError):
    """Raised when a result is requested before the fit or the sampler has run."""


class PyrobnnWarning(UserWarning):
    """The category of pyrobnn's warnings, which say that a result may not be what you intended.

    It is a subclass of `UserWarning`. To turn these warnings into errors, call
    `warnings.simplefilter("error", pyrobnn.PyrobnnWarning)`.
    """


def warn(message: str) -> None:
    warnings.warn(message, PyrobnnWarning, stacklevel=3)
