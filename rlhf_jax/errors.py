"""The errors that the command shows as one message instead of a traceback."""


class UserError(ValueError):
    """A mistake in a config, file, checkpoint or reward. The command exits with status 2."""


class DivergenceError(RuntimeError):
    """Too many updates in a row were not finite. The command exits with status 1."""
