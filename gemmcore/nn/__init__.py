"""Linear layers on gemmcore, and `convert`, which puts them into a model."""

from gemmcore import _released
from gemmcore.nn._convert import convert
from gemmcore.nn._linear import Linear
from gemmcore.nn._weight import QuantizedWeight

__all__ = ["Linear", "QuantizedWeight", "convert"]

_released.publish(__name__)
