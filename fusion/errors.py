"""Errors that a user can mend. The command line prints them as one line; anything else is a bug."""


class FusionError(Exception):
    """The base of every error that `fusion` raises on purpose."""


class UsageError(FusionError, ValueError):
    """An option, a setting or an input array is wrong."""


class ModelError(FusionError):
    """A model cannot be read, written or executed as it stands."""


class DeviceError(FusionError):
    """A GPU, its driver, its compiler or one of its libraries failed or is absent."""


class MissingDependencyError(FusionError, ImportError):
    """An optional package is not installed."""


class UnsupportedError(FusionError):
    """A node is valid, but beyond what we fuse or execute. The message is the reason."""


class VerificationError(FusionError):
    """The optimized model does not compute what the original does."""
