"""The instructions that each of our programs is meant to have, and no others."""

import contextlib
import re
from unittest import mock

from machine_code import MachineCode

from gemmcore.backends.rocm.archs import ARCHITECTURES
from gemmcore.backends.rocm.runtime import simulator

FP32_MFMA, SCALED_MFMA = "v_mfma_f32_16x16x4f32", "v_mfma_scale_f32_16x16x128_f8f6f4"
FP8_MFMA = "v_mfma_f32_16x16x32_fp8_fp8"
WMMA = {
    "F16": "v_wmma_f32_16x16x16_f16",
    "Bf16": "v_wmma_f32_16x16x16_bf16",
    "I8": "v_wmma_i32_16x16x16_iu8",
    "Fp8": "v_wmma_f32_16x16x16_fp8_fp8",
}
MFMA = {
    "gfx90a": {
        "F16": "v_mfma_f32_16x16x16f16",
        "Bf16": "v_mfma_f32_16x16x16bf16_1k",
        "I8": "v_mfma_i32_16x16x16i8",
    },
    "gfx942": {
        "F16": "v_mfma_f32_16x16x16_f16",
        "Bf16": "v_mfma_f32_16x16x16_bf16",
        "I8": "v_mfma_i32_16x16x32_i8",
        "Fp8": FP8_MFMA,
    },
    "gfx950": {
        "F16": "v_mfma_f32_16x16x32_f16",
        "Bf16": "v_mfma_f32_16x16x32_bf16",
        "I8": "v_mfma_i32_16x16x64_i8",
        "Fp8": SCALED_MFMA,
        "Fp4": SCALED_MFMA,
    },
}
LOAD_TO_LDS = {
    "gfx90a": "global_load_dword .* lds",
    "gfx942": "global_load_lds_dword ",
    "gfx950": "global_load_lds_dwordx4 ",
}
NON_TEMPORAL_LOAD = r"(?:global|buffer)_load_(\w+) .* (?:nt|slc|th:TH_LOAD_NT)$"
LEAST_LOADS_IN_FLIGHT = {"gemv": 4, "skinny": 4, "decode": 2}


@contextlib.contextmanager
def inspecting(arch):
    """Checks the machine code of every program that is simulated within."""
    with mock.patch.object(simulator, "launcher", wraps=simulator.launcher) as launcher:
        yield
    programs = dict.fromkeys(call.args[0] for call in launcher.call_args_list)
    for program in programs:
        check_machine_code(program, arch)


def member(program, name):
    """Of the program's Config, as text."""
    found = re.search(rf"^  (?:using|static constexpr \w+) {name} = (.*);$", program.source, re.MULTILINE)
    return found and found[1].removeprefix("operand::")


def intended_products(program, arch):
    if program.entry in ("gemv", "skinny"):
        name = member(program, "Format")
        if name.startswith("E4m3"):
            return {FP8_MFMA}
        return set() if arch == "gfx90a" else {"v_mfma_f32_4x4x4_16b_" + name.lower().replace("fp", "f")}
    if program.entry not in ("decode", "tiled"):
        return set()
    kind = member(program, "Operand")
    fastest = {MFMA.get(arch, WMMA)[kind]}
    if not (ARCHITECTURES[arch].mfma_flushes and member(program, "A").startswith(("Side<Bf16", "Side<Fp16"))):
        return fastest
    return {FP32_MFMA} if (program.entry, kind) == ("tiled", "F16") else {FP32_MFMA, *fastest}


def check_machine_code(program, arch):
    code = MachineCode(program, arch)
    text, what = code.text, code.description
    assert set(re.findall(r"v_(?:mfma|wmma|dot)\w+", text)) == intended_products(program, arch), what
    assert not re.search("flat_|scratch_", text), what
    # No sum is atomic. The decode kernel counts its splits' arrivals.
    atomics = set(re.findall(r"atomic_([a-z]+)", text))
    assert atomics == ({"cmpswap"} if program.entry == "decode" else set()), what
    if member(program, "kQuantizes") == "true":
        assert "v_cvt_scalef32_pk_fp4_bf16" in text, what
    if program.entry == "skinny":
        assert re.search(LOAD_TO_LDS[arch], text), what
    if program.entry == "tiled":
        # With two operands of four bits, a stage may have only 8 bytes for each lane.
        are_nibbles = all("fp4" in member(program, side) for side in "AB")
        widths = "dwordx[24]|b64|b128" if are_nibbles else "dwordx4|b128"
        assert re.search(f"(global|buffer)_load_({widths})", text), what
        if all(", 0, " in member(program, side) for side in "AB"):  # with no scales in LDS
            # As the simulator's count of bank conflicts takes them to be.
            reads = re.findall(r"ds_(?:read|load)(\w+)", "\n".join(max(code.main_loops, key=len)))
            assert set(reads) == {"_b128"}, what
    if program.entry in LEAST_LOADS_IN_FLIGHT:
        # Only weights are loaded as non-temporal: all of them 16 bytes wide, and none before its wait alone.
        parts = re.split(r"s_waitcnt.*vmcnt|s_wait_loadcnt", text)
        batches = [found for part in parts if (found := re.findall(NON_TEMPORAL_LOAD, part, re.MULTILINE))]
        assert {width for batch in batches for width in batch} in ({"dwordx4"}, {"b128"}), what
        assert min(map(len, batches)) >= LEAST_LOADS_IN_FLIGHT[program.entry], what
    return code
