"""The shared suite in the simulator. None of this runs on AMD hardware.

Most cases cost a compilation, and all of them on every architecture take hours. So that is left to --large.
Here each kernel gets its own sample on each architecture, and some get whole groups of cases.
"""

import collections
import random

import pytest
from helpers import EXHAUSTIVE
from intended_code import inspecting
from rocm_runs import RUNS, SAMPLE, distinct, small_chip

import gemmcore
from gemmcore import Target
from gemmcore.backends.rocm.runtime import launch
from gemmcore.testing import check_kernel, configs, conformance_cases, simulate
from gemmcore.testing._subject import cost

# How many problems of each group. Those of "sizes" share their programs.
FEW = {"sizes": 4, "grouped": 1, "moe": 1}
MORE = {"configs": 3, "sizes": 6, "operands": 2, "random": 1, "grouped": 1, "moe": 2}
MOST_COST = 2**23

NUMERICS = ("values", "rounding", "views")
GROUPS = [
    ("rocm.gemv", "gfx942", ("",)),
    ("rocm.skinny", "gfx90a", (*NUMERICS, "fusion: gated at", "fusion: epilogue at")),
    ("rocm.skinny_fp8", "gfx942", ("rounding", "scales")),
    ("rocm.split_k", "gfx90a", (*NUMERICS, "fusion: gated at", "grouped: wild", "grouped: nans")),
    ("rocm.split_k_wmma", "gfx1151", NUMERICS),
    ("rocm.mxfp4", "gfx950", ("scales", "invariance")),
    ("rocm.decode_quant", "gfx942", ("scales",)),
    ("rocm.tiled", "gfx90a", (*NUMERICS, "invariance", "fusion: gated at", "grouped: groups of")),
    ("rocm.tiled_wmma", "gfx1151", ("values", "rounding")),
    ("rocm.tiled_quant", "gfx1201", ("scales",)),
    ("rocm.moe", "gfx950", ("moe: ids", "moe: repeated", "moe: a clamped", "moe: weights in")),
    ("torch.hipblaslt", "gfx942", (*NUMERICS, "fusion: gated at", "fusion: epilogue at")),
    ("torch.hipblaslt_w8a8", "gfx942", ("rounding", "scales")),
    ("torch.hipblaslt_quant", "gfx950", ("scales",)),
]


def failures(outcomes):
    return [each for each in outcomes if each.status == "failed"]


def check_sample(name, arch, counts):
    """Of the cases that are one problem each. A refusal would spend its time in another kernel."""
    with simulate(small_chip(arch)) as simulation, inspecting(arch):
        support, groups = gemmcore.kernels()[name].support, collections.defaultdict(list)
        for case in conformance_cases(name, "cpu"):
            problem = getattr(case._check, "keywords", {}).get("problem")
            if problem and not (problem.is_empty or support.refusals(problem, simulation.target)):
                groups[case.name.partition(":")[0]] += [case] * (cost(problem) <= MOST_COST)
        chance = random.Random(name + arch)
        chosen = (
            chance.sample(cases, min(len(cases), counts.get(group, 0))) for group, cases in groups.items()
        )
        outcomes = [case.run() for cases in chosen for case in cases]
    assert outcomes and [each for each in outcomes if each.status != "passed"] == []


@pytest.fixture
def without_configs(monkeypatch):
    """Looking for them takes seconds."""
    monkeypatch.setattr("gemmcore.testing._configs.config_problems", lambda subject: ())


@pytest.mark.parametrize(("name", "arch"), SAMPLE)
def test_a_few_cases_of_the_shared_suite_and_their_machine_code(without_configs, name, arch):
    check_sample(name, arch, FEW)


def test_the_kernel_that_takes_over_is_judged_by_its_own_allowances(without_configs):
    """RDNA3's WMMA does not sum even small integers exactly, unless they are int8."""
    with simulate(small_chip("gfx1151")):
        cases = {case.name: case for case in conformance_cases("rocm.tiled_int8", "cpu")}
        assert cases["operands: M=8 N=37 K=144 (a fp16, b fp16, out fp16)"].run().status == "refused"


@EXHAUSTIVE
@pytest.mark.parametrize(("name", "arch"), distinct(RUNS))
def test_a_sample_of_the_shared_suite_and_its_machine_code(name, arch):
    check_sample(name, arch, MORE)


@EXHAUSTIVE
@pytest.mark.parametrize(("name", "arch", "wanted"), GROUPS, ids=[each[0] for each in GROUPS])
def test_whole_groups_of_the_shared_suite(monkeypatch, without_configs, name, arch, wanted):
    monkeypatch.setattr(launch, "_code_object", lambda *_: b"")  # which would take half of the time
    with simulate(small_chip(arch)):
        outcomes = [case.run() for case in conformance_cases(name, "cpu") if case.name.startswith(wanted)]
    assert not failures(outcomes)
    passed = [each.case for each in outcomes if each.status == "passed"]
    assert all(any(case.startswith(start) for case in passed) for start in wanted)


@EXHAUSTIVE
@pytest.mark.large
@pytest.mark.parametrize("chip", [small_chip, Target.preset], ids=["few CUs", "whole chip"])
@pytest.mark.parametrize(("name", "arch"), RUNS)
def test_the_shared_suite_and_its_machine_code(name, arch, chip):
    with simulate(chip(arch)) as simulation, inspecting(arch):
        outcomes = check_kernel(name, "cpu")
    assert len(simulation.launches) > 150
    of_configs = [each for each in outcomes if each.case.startswith("configs")]
    assert all(each.status == "passed" or each.detail.startswith("large") for each in of_configs)


@EXHAUSTIVE
@pytest.mark.parametrize("name", ["rocm.gemv", "rocm.skinny", "rocm.split_k", "rocm.tiled"])
def test_a_small_chip_has_the_configs_of_a_whole_one(name):
    kernel = gemmcore.kernels()[name]
    assert configs(kernel, "gfx942").keys() <= configs(kernel, small_chip("gfx942")).keys()
