"""How a problem's operands reach the tensor cores, and which scales go with them."""

from typing import NamedTuple

from gemmcore import Operand, Problem

BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "e4m3": 1, "mxfp4": 0.5}


class Scheme(NamedTuple):
    a: str
    b: str
    """As the kernel finds them in memory. By then an `a` in MXFP4 has become bf16."""
    scaled: bool = False
    """Whether it takes ScaledEpilogue."""
    blocked: bool = False
    """Whether an fp32 scale changes along K."""

    @classmethod
    def of(cls, problem: Problem) -> "Scheme":
        a, b, result = (name.removeprefix("fp8_") for name in problem.formats)
        scaled = problem.is_quantized or (a == "int8" and result != "int32")
        blocked = is_blocked(problem.a) or is_blocked(problem.b)
        return cls("bf16" if a == "mxfp4" else a, b, scaled, blocked)

    @property
    def multiplied(self) -> str:
        """By mma.sync, whose FP8 sums are not to be had in fp32 everywhere."""
        return "fp16" if self.scaled and self.a == "e4m3" else self.a

    @property
    def block(self) -> int:
        """The values of k whose sums share a scale, or 0. fp16 weights cannot hold MXFP4's."""
        return 32 if (self.a, self.b) == ("fp16", "mxfp4") else 128 * self.blocked

    @property
    def epilogue(self) -> str:
        return "ScaledEpilogue" if self.scaled else "BiasEpilogue"

    def decoder(self, name: str, by_instruction: bool = False) -> str:
        """Its type in csrc_cuda/formats/decoders.cuh."""
        to = self.multiplied.capitalize()
        if name == self.multiplied:
            return f"Stored<{to}>"
        return (
            f"FromMxfp4<{to}>" if name == "mxfp4" else f"FromE4m3<{to}, {+(by_instruction and to == 'Fp16')}>"
        )


def is_blocked(operand: Operand) -> bool:
    return operand.scale in ("block", "group")
