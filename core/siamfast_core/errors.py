"""The errors that a call can raise. A rejected call leaves its session unchanged."""


class SiamFastError(Exception):
    """Base class of every error that SiamFAST raises for an expected failure."""


class InvalidInput(SiamFastError, ValueError):
    """An argument or a file is invalid. A retry fails in the same way."""


class Overloaded(SiamFastError):
    """A limit on sessions, targets or queued bytes was reached."""


class SessionLost(SiamFastError):
    """The session is unknown, has expired, or was taken over by another stream."""


class Unavailable(SiamFastError):
    """The server or its device is unreachable, has failed or has timed out."""
