"""The errors that a user can cause. Their messages say what is wrong, where, and what to do."""


class AutodiffError(Exception):
    """The input cannot be handled."""


class UsageError(AutodiffError):
    """The options make no sense, whatever the model."""


class Unsupported(AutodiffError):
    """A rule cannot handle one node. Whoever called the rule adds which node that is."""
