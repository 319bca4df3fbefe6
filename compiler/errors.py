"""The errors that a user can cause. Their messages say what is wrong, where, and what to do."""


class AutodiffError(Exception):
    """The input cannot be handled."""


class UsageError(AutodiffError):
    """The options make no sense, whatever the model."""


class Unsupported(AutodiffError):
    """A rule cannot handle one node. Whoever called the rule adds which node that is."""


class CheckFailed(AutodiffError):
    """The numerical check refuses a model. `report` is what it found, as plain data."""

    def __init__(self, message: str, report: dict[str, object]) -> None:
        super().__init__(message)
        self.report = report


class Stopped(AutodiffError):
    """A signal ended a training run."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
