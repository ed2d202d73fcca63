"""Test inputs, the float64 oracle, the conformance suite that every kernel faces, and the simulator."""

from gemmcore import _released
from gemmcore._reference.judging import ConformanceError, check_result, error_bound
from gemmcore._reference.oracle import oracle
from gemmcore._reference.specs import make_spec
from gemmcore.testing._configs import configs
from gemmcore.testing._simulation import SimulatedLaunch, Simulation, Traffic, current_simulation, simulate
from gemmcore.testing._suite import Case, Outcome, check_kernel, conformance_cases

__all__ = [
    "Case",
    "ConformanceError",
    "Outcome",
    "SimulatedLaunch",
    "Simulation",
    "Traffic",
    "check_kernel",
    "check_result",
    "configs",
    "conformance_cases",
    "current_simulation",
    "error_bound",
    "make_spec",
    "oracle",
    "simulate",
]

_released.publish(__name__)
