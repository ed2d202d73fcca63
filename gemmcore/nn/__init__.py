"""Linear layers on gemmcore, and `convert`, which puts them into a model."""

from gemmcore.nn._convert import convert
from gemmcore.nn._linear import Linear

__all__ = ["Linear", "convert"]
