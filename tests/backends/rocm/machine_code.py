"""Reads a program's assembly: its resources, and its instructions by loop."""

import collections
import re

from gemmcore import Target
from gemmcore.backends.rocm.archs import ARCHITECTURES
from gemmcore.backends.rocm.runtime import compiler

MATRIX = r"v_(mfma|wmma)"


class MachineCode:
    """Of a program that takes its arguments as packed, spills nothing, and fits LDS."""

    def __init__(self, program, arch):
        config = program.source.partition("struct Config")[2].partition("}")[0]
        self.description = f"{program.entry} for {arch}{config}"
        compiler.code_object(program, arch)
        text = compiler.assembly(program, arch)
        self.metadata = compiler.metadata(text, program.entry)
        for key in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
            assert self.number(key) == 0, (key, self.description)
        assert self.number("group_segment_fixed_size") <= Target.preset(arch).shared_memory
        assert self.number("wavefront_size") == ARCHITECTURES[arch].wave_size
        self.instructions, loops = _by_innermost_loop(text)
        self.main_loops = [body for body in loops if count(MATRIX, body)]
        self.text = "\n".join(self.instructions)

    def number(self, key):
        return compiler.number(self.metadata, key)

    @property
    def vector_instructions_per_product(self):
        """In the worst main loop. Every branch of it counts."""
        return max(count("v_", body) / count(MATRIX, body) - 1 for body in self.main_loops)

    @property
    def outside_the_main_loops(self):
        """Every branch counts."""
        return len(self.instructions) - sum(map(len, self.main_loops))

    @property
    def store_bytes(self):
        names = re.findall(r"^(?:global|buffer|flat)_store_(\w+)", self.text, re.MULTILINE)
        sizes = {"dword": 4, "dwordx2": 8, "dwordx4": 16, "b32": 4, "b64": 8, "b128": 16}
        return {sizes.get(name, 2) for name in names}


def count(pattern, instructions):
    return sum(bool(re.match(pattern, each)) for each in instructions)


def _by_innermost_loop(text):
    """The compiler says in a comment which loop each block heads, or lies in."""
    everything, loops = [], collections.defaultdict(list)
    for block in re.split(
        r"^(?=\.LBB\d+_\d+:|; %bb\.\d+:)", text.partition(".Lfunc_end")[0], flags=re.MULTILINE
    ):
        instructions = re.findall(r"^\t([a-z].*)", block, re.MULTILINE)
        everything += instructions
        header = (
            re.match(r"\.L(BB\d+_\d+):", block)
            if "Loop Header" in block
            else re.search(r"in Loop: Header=(\w+)", block)
        )
        if header:
            loops[header[1]] += instructions
    return everything, list(loops.values())
