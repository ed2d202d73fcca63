"""The first-use check depends on no ambient mode, and hands `launch` what a real call does."""

import contextlib

import pytest
import torch
from helpers import cpu_kernel, integers, multiply
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import gemmcore
from gemmcore import Dim, GemmSpec, Target
from gemmcore._dispatch.trial import settings_are_default, try_out
from gemmcore._problem.problem import plain_problem


class NoFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the mode saw {function}")


class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the mode saw {function}")


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "default device": lambda: torch.device("meta"),
    "function mode": NoFunctions,
    "dispatch mode": NoOperators,
}
SETTINGS = {
    "bf16": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "precision": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "deterministic": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "flush": lambda: setting(torch.set_flush_denormal, True, False),
}


@pytest.mark.parametrize("name", MODES | SETTINGS)
def test_the_outcome_is_the_same_in_every_mode(name):
    def outcome(launch):
        def build(kernel, problem):
            return kernel.build(problem, target)

        return try_out(cpu_kernel(launch=launch, bias=True), plain_problem(4, 6, 64), target, cpu, build)

    target, cpu, state = Target.preset("cpu"), torch.device("cpu"), torch.get_rng_state()
    launches = multiply, lambda spec, out: multiply(spec.replace(bias=None), out)
    usual = list(map(outcome, launches))
    with (MODES | SETTINGS)[name]():
        assert list(map(outcome, launches)) == usual
        assert settings_are_default() == (name in MODES)
    assert not usual[0] and "differ" in usual[1] and torch.equal(state, torch.get_rng_state())


def test_launch_gets_every_field_of_the_spec(add_kernels):
    seen = []

    def launch(spec, out):
        seen.append((spec.split_k, spec.acc_dtype, type(spec.b)))
        multiply(spec, out)

    support = {"formats": (("fp16",) * 3,), "split_k": Dim(), "fp16_sums": True}
    add_kernels(cpu_kernel(launch=launch, options={"verified": ()}, **support))
    a, b = (integers(rows, 64, dtype=torch.float16) for rows in (4, 6))
    gemmcore.run(GemmSpec(a, b, split_k=3, acc_dtype=torch.float16))
    assert seen == [(3, torch.float16, torch.Tensor)] * 2
