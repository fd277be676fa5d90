"""Errors that a user can act on. The commands print them as one message, without a traceback."""


class UserError(Exception):
    """A mistake in the input or the settings. The message names the cause and the remedy."""


class DamagedStoreError(UserError):
    """A file of a store is missing, or is not what was written."""
