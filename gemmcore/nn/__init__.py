"""Layers on gemmcore, and the calls that put them into a model."""

from gemmcore import _released
from gemmcore.nn._convert import convert
from gemmcore.nn._coverage import Coverage, coverage
from gemmcore.nn._experts import Experts
from gemmcore.nn._linear import Linear
from gemmcore.nn._pretrained import from_pretrained
from gemmcore.nn._warm_up import warm_up
from gemmcore.nn._weight import QuantizedWeight

__all__ = [
    "Coverage",
    "Experts",
    "Linear",
    "QuantizedWeight",
    "convert",
    "coverage",
    "from_pretrained",
    "warm_up",
]

_released.publish(__name__)
