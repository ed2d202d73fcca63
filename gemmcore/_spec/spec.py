"""One GEMM, or one layer of experts, with its operands."""

from typing import Any, Self

import torch

from gemmcore._functions.elementwise import SWIGLU, Bound, Elementwise
from gemmcore._problem.problem import Problem
from gemmcore._spec.geometry import measure
from gemmcore._spec.prepared import PreparedValue
from gemmcore._spec.ready import Ready
from gemmcore.formats._quantized import Matrix


class GemmSpec:
    """One GEMM: `a @ b.T + bias`, as `F.linear`. It is checked when it is used, not when it is made.

    a:          [..., M, K] or [K]; a tensor, a `Quantized` or a bound `elementwise` function
    b:          [N, K], or [..., N, K] for a batch; the same, or the result of `prepare`
    bias:       anything that broadcasts to the result
    out:        where to write the result; a tensor of the epilogue, or one that overlaps no other
    out_dtype:  the result's type; by default `out`'s, or else `a`'s (int32 for int8, bf16 for a `Quantized`)
    acc_dtype:  torch.float16 allows fp16 operands to be summed in fp16, which some GPUs do twice as fast
    quantize_a: a format; the result is then that of `quantize(a, format, rounding=rounding)` in a's place
    a_scale:    how quantize_a scales: "row" (the default), "group" (1 × 128), "tensor", or a static scale,
                which is an fp32 tensor of one value; values then saturate
    epilogue:   a bound `elementwise` function of the sum, after the scales and the bias, in fp32; or a
                `gated` one, which halves the result's columns
    offsets:    for a grouped GEMM, int32 [E] on the device: where each group's rows of `a` [M, K] end.
                Then `b` is [E, N, K] and the bias [E, N]. Rows past the last end are zero
    ready:      a `Ready`, if the rows of `a` are still arriving
    split_k:    into how many parts K is cut, each summed apart; by default the kernel chooses
    kernel:     the name of the one kernel that may run
    batch_invariant: a row's result has the same bits whatever M and the other rows are
    """

    __slots__ = (
        "a",
        "a_scale",
        "acc_dtype",
        "b",
        "batch_invariant",
        "bias",
        "epilogue",
        "kernel",
        "offsets",
        "out",
        "out_dtype",
        "quantize_a",
        "ready",
        "rounding",
        "split_k",
    )
    _is_moe = False

    def __init__(
        self,
        a: Matrix | Bound,
        b: Matrix | PreparedValue | Bound,
        bias: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        acc_dtype: torch.dtype | None = None,
        quantize_a: str | None = None,
        rounding: str | None = None,
        split_k: int | None = None,
        kernel: str | None = None,
        epilogue: Bound | None = None,
        ready: Ready | None = None,
        batch_invariant: bool = False,
        a_scale: str | torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
    ) -> None:
        self.a: Any = a  # a kernel knows from its problem what it finds here
        self.b: Any = b
        self.bias = bias
        self.out = out
        self.out_dtype = out_dtype
        self.acc_dtype = acc_dtype
        self.quantize_a = quantize_a
        self.rounding = rounding
        self.split_k = split_k
        self.kernel = kernel
        self.epilogue = epilogue
        self.ready = ready
        self.batch_invariant = batch_invariant
        self.a_scale: Any = a_scale
        self.offsets: Any = offsets

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle of an earlier release lacks the fields that came later."""
        for name, value in ({"a_scale": None, "offsets": None} | state[1]).items():
            setattr(self, name, value)

    @property
    def problem(self) -> Problem:
        """The spec without its tensors. Raises `SpecError` if it is malformed."""
        return measure(self).problem

    @property
    def _has_functions(self) -> bool:
        return isinstance(self.a, Bound) or isinstance(self.b, Bound) or self.epilogue is not None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. It is the one way to give a spec other operands, and is quick."""
        new = object.__new__(
            type(self)
        )  # field by field, which is quickest and which torch.compile can trace
        new.a, new.b, new.bias, new.out = self.a, self.b, self.bias, self.out
        new.out_dtype, new.acc_dtype, new.split_k = self.out_dtype, self.acc_dtype, self.split_k
        new.quantize_a, new.rounding = self.quantize_a, self.rounding
        new.epilogue, new.ready, new.kernel = self.epilogue, self.ready, self.kernel
        new.batch_invariant, new.a_scale, new.offsets = self.batch_invariant, self.a_scale, self.offsets
        try:
            for name in changes:
                setattr(new, name, changes[name])
        except AttributeError:
            raise TypeError(f"GemmSpec has no field {name!r}") from None
        return new

    def __repr__(self) -> str:
        def show(value: object) -> str:
            if isinstance(value, torch.Tensor):
                return f"<{value.dtype} {list(value.shape)} on {value.device}>"
            return repr(value)

        fields = ((name, getattr(self, name, None)) for name in (*GemmSpec.__slots__, *MoeSpec.__slots__))
        given = (
            f"{name}={show(value)}" for name, value in fields if value is not None and value is not False
        )
        return f"{type(self).__name__}({', '.join(given)})"


class MoeSpec(GemmSpec):
    """The arguments of `moe`, as a spec for `run`, `explain` and kernels. It also takes `out` and `kernel`.

    Its first GEMM goes by the usual names: `a` is x, `b` is gate_up, `bias` is gate_up_bias, and `epilogue`
    is the activation.
    """

    __slots__ = ("down", "down_bias", "expert_ids", "expert_weights")
    _is_moe = True

    def __init__(
        self,
        x: torch.Tensor,
        gate_up: Matrix | PreparedValue,
        down: Matrix | PreparedValue,
        expert_ids: torch.Tensor,
        expert_weights: torch.Tensor,
        *,
        activation: Bound | Elementwise = SWIGLU,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        quantize_a: str | None = None,
        a_scale: str | torch.Tensor | None = None,
        batch_invariant: bool = False,
        out: torch.Tensor | None = None,
        kernel: str | None = None,
    ) -> None:
        self.a, self.b, self.bias, self.out, self.kernel = x, gate_up, gate_up_bias, out, kernel
        self.epilogue = activation.bind() if isinstance(activation, Elementwise) else activation
        self.quantize_a, self.a_scale, self.batch_invariant = quantize_a, a_scale, batch_invariant
        self.out_dtype = self.acc_dtype = self.rounding = self.split_k = self.ready = self.offsets = None
        self.down: Any = down
        self.down_bias, self.expert_ids, self.expert_weights = down_bias, expert_ids, expert_weights

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        own = {"down": self.down, "down_bias": self.down_bias}
        own["expert_ids"], own["expert_weights"] = self.expert_ids, self.expert_weights
        return super().replace(**own | changes)
