"""The library's exceptions and warnings."""


class ModelError(ValueError):
    """The model is invalid, or is one that the engine cannot fit."""


class DataError(ValueError):
    """The data does not fit the model."""


class NumericalError(ArithmeticError):
    """A run produced a value that is not finite, or a belief that is not a distribution."""


class ConvergenceWarning(UserWarning):
    """A run ended before it converged."""
