"""The errors that the command shows as one message instead of a traceback."""


class UserError(ValueError):
    """A mistake in a config, file, checkpoint or reward. The command exits with status 2."""


class DivergenceError(RuntimeError):
    """Training diverged: its weights or updates are NaN or far too large. The command exits with status 1."""
