"""What gemmcore raises, and the warning that it gives."""

import warnings


class GemmError(Exception):
    """The base of all of gemmcore's errors."""


class SpecError(GemmError, ValueError):
    """The input is malformed: no kernel on any device could run it."""


class BackendUnavailableError(GemmError):
    """A kernel needs something that this machine lacks. The message says what to install."""


class CompileError(GemmError):
    """A kernel could not be built."""


class LaunchError(GemmError):
    """A kernel could not be started."""


class LaunchRefused(LaunchError):
    """A launch wrote nothing, as the context cannot hold its grid. The next kernel runs in its place."""


class GemmWarning(UserWarning):
    """A kernel or plugin was passed over. The result is still right."""


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, GemmWarning, stacklevel=2)


def forget_warnings() -> None:
    _warned.clear()


def summarise(error: BaseException) -> str:
    """An exception in words. Ours are written to stand alone; others need their type."""
    return str(error) if isinstance(error, GemmError) else f"{type(error).__name__}: {error}"
