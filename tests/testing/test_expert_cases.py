"""The suite catches the faults that kernels for gated epilogues, groups and MoE layers are likely to have."""

import pytest
import torch
from helpers import BF16, cpu_kernel

import gemmcore
from gemmcore import Dim
from gemmcore.plugin import GATINGS
from gemmcore.testing import ConformanceError, check_result, configs, conformance_cases, make_spec
from gemmcore.testing._routed import recipes, shaped

FP8 = {"formats": (("fp8_e4m3", "fp8_e4m3", "bf16"),), "quantizes": ("bf16",)}
FP8 |= {"a_scales": ("row",), "b_scales": ("row",), "allowances": ("fp8_accumulation",)}


def right(spec, out):
    gemmcore.run(spec.replace(out=out, kernel="torch.matmul"))


def failures(add_kernels, launch, kind, prefix, **support):
    """Lazily, as one is enough."""
    add_kernels(cpu_kernel(launch=launch, kinds=(kind,), gated=GATINGS, bias=True, **support))
    outcomes = (case.run() for case in conformance_cases("acme.gemm", "cpu") if case.name.startswith(prefix))
    return (each for each in outcomes if each.status == "failed")


def swaps_gate_and_up(spec, out):
    right(spec.replace(b=spec.b.roll(len(spec.b) // 2, 0), bias=spec.bias.roll(len(spec.b) // 2)), out)


def gives_up_the_gates_bias(spec, out):
    right(spec.replace(bias=spec.bias[: len(spec.b) // 2].repeat(2)), out)


def leaves_the_last_rows(spec, out):
    right(spec, whole := torch.empty_like(out))
    out[: spec.offsets[-1]] = whole[: spec.offsets[-1]]


def gives_an_empty_group_a_row(spec, out):
    sizes = spec.offsets.diff(prepend=spec.offsets.new_zeros(1))
    right(spec.replace(offsets=spec.offsets + (sizes == 0)), out)


def trusts_the_ends(spec, out):
    right(spec, out)
    if spec.offsets.max() > len(out):
        out.as_strided((), (), out.storage_offset() + out.numel()).zero_()


def clamps_the_ids(spec, out):
    right(spec.replace(expert_ids=spec.expert_ids.clamp(max=spec.b.shape[0] - 1)), out)


def reads_half_of_each_id(spec, out):
    right(spec.replace(expert_ids=spec.expert_ids.int()), out)


def multiplies_padding_by_zero(spec, out):
    is_here = (spec.expert_ids >= 0) & (spec.expert_ids < spec.b.shape[0])
    right(
        spec.replace(expert_ids=spec.expert_ids * is_here, expert_weights=spec.expert_weights * is_here), out
    )


def forgets_a_repeated_id(spec, out):
    ids = spec.expert_ids.clone()
    if spec.b.shape[0] >= ids.shape[1]:
        ids[:, 1:][ids[:, 1:] == ids[:, :-1]] = -1
    right(spec.replace(expert_ids=ids), out)


def forgets_the_second_bias(spec, out):
    right(spec.replace(down_bias=None), out)


@pytest.mark.parametrize(
    ("launch", "kind", "prefix"),
    [
        (swaps_gate_and_up, "gemm", "fusion: gated"),
        (gives_up_the_gates_bias, "gemm", "fusion: gated"),
        (leaves_the_last_rows, "grouped", "grouped"),
        (gives_an_empty_group_a_row, "grouped", "grouped"),
        (trusts_the_ends, "grouped", "grouped: wild"),
        (clamps_the_ids, "moe", "moe"),
        (reads_half_of_each_id, "moe", "moe: ids"),
        (multiplies_padding_by_zero, "moe", "moe: ids"),
        (forgets_a_repeated_id, "moe", "moe: repeated"),
        (forgets_the_second_bias, "moe", "moe"),
    ],
)
def test_a_wrong_kernel_is_caught(add_kernels, launch, kind, prefix):
    found = next(failures(add_kernels, launch, kind, prefix)).detail
    assert "wrong result" in found or "stray write" in found


@pytest.mark.parametrize("kind", ["grouped", "moe"])
def test_a_narrow_but_right_kernel_passes(add_kernels, kind):
    limits = {"m": Dim(max=64), "n": Dim(multiple_of=16), "k": Dim(multiple_of=32), "top_k": Dim(max=4)}
    assert not list(failures(add_kernels, right, kind, "", groups=Dim(min=2, max=100), **limits, **FP8))


@pytest.mark.parametrize("support", [{"formats": (BF16,)}, FP8])
@pytest.mark.parametrize("role", ["b", "down"])
def test_eight_products_lost_among_thousands_are_seen(add_kernels, support, role):
    add_kernels(kernel := cpu_kernel(launch=right, kinds=("moe",), gated=GATINGS, **support))
    problem = shaped(kernel.support, recipes(kernel.support, "moe")[-1], 2, 8, 2048, 1024)
    spec = make_spec(problem, data="integers").replace(kernel=kernel.name)
    check_result(gemmcore.run(spec), spec, exact=True)
    lossy = gemmcore.formats.each_tensor(torch.clone, getattr(spec, role))
    gemmcore.formats.stored(lossy)[..., 64:72] = 0
    with pytest.raises(ConformanceError, match="wrong result"):
        check_result(gemmcore.run(spec.replace(**{role: lossy})), spec, exact=True)


def test_the_search_reaches_configs_that_depend_on_the_routing():
    def config(problem, target):
        rows = problem.stages[0].m / problem.groups
        return (
            problem.kind,
            "one token" if problem.m == 1 else 16 if rows <= 16 else 64 if rows <= 64 else 128,
        )

    kernel = cpu_kernel(kinds=("grouped", "moe"), gated=GATINGS, options={"config": config})
    assert len(configs(kernel, "cpu")) == 8
