"""The error that carries an explanation."""

from gemmcore._base.errors import GemmError
from gemmcore._problem.explanation import Explanation


class UnsupportedError(GemmError):
    """The spec is valid, but the pinned kernel refuses it, or every kernel does."""

    def __init__(self, message: str, explanation: Explanation | None = None) -> None:
        super().__init__(message)
        self.explanation = explanation
