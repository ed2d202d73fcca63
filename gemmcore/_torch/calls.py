"""The ways to ask for a multiplication."""

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_tensor
from gemmcore._dispatch.routes import bound_token, check_spec, execute, route_for
from gemmcore._functions.elementwise import Bound
from gemmcore._spec.prepared import Prepared, alias, unwrap
from gemmcore._spec.ready import Ready
from gemmcore._spec.spec import GemmSpec
from gemmcore._torch.operators import OPTIONS
from gemmcore._torch.tracked import execute_tracked, is_tracked
from gemmcore.formats._quantized import Matrix


def run(spec: GemmSpec) -> torch.Tensor:
    """Multiply, on the operands' device and its current stream. Returns `spec.out`, or a new tensor."""
    if not isinstance(spec, GemmSpec):
        check_spec(spec)
    if is_tracked(spec.a, unwrap(spec.b), spec.bias, spec.out, spec.epilogue):
        return execute_tracked(spec)
    return execute(spec)


def linear(x: Matrix, weight: Matrix | Prepared, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias`, as `F.linear`."""
    return run(GemmSpec(x, weight, bias))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, as `torch.matmul`: `b` is [..., K, N] or [K]."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and b.layout == torch.strided):
        check_tensor("a", a)
        check_tensor("b", b)
    if not (a.dim() and b.dim()) or a.shape[-1] != b.shape[-min(b.dim(), 2)]:
        raise SpecError(
            f"a has shape {list(a.shape)} and b {list(b.shape)}; matmul needs [..., K] and [..., K, N]"
        )
    if b.dim() == 1:
        return run(GemmSpec(a, b.unsqueeze(0))).squeeze(-1)
    return run(GemmSpec(a, b.mT))


class Plan:
    """A spec's `b`, bias and options, bound and ready for any `a`. See `plan`."""

    __slots__ = ("_b", "_bias", "_epilogue", "_kernel", "_key", "_options", "_sources", "_tracked")

    def __init__(self, spec: GemmSpec) -> None:
        route = route_for(spec)
        self._kernel, self._epilogue = route.kernel.name, spec.epilogue
        self._sources, self._tracked = (spec.b, spec.bias), unwrap(spec.b)
        # Aliases share the memory, but nobody else can change their shapes, so their key stays true.
        self._b = alias(spec.b)
        self._bias = None if spec.bias is None else spec.bias.detach()
        out_dtype = route.dtype if spec.out is not None else spec.out_dtype
        bound = spec.replace(b=self._b, bias=self._bias, out_dtype=out_dtype, epilogue=None, ready=None)
        self._key = bound_token(bound)
        # Only those that are set, as each keyword costs every call some time.
        self._options = {name: value for name in OPTIONS if (value := getattr(bound, name))}

    @property
    def kernel(self) -> str:
        """The name of the kernel chosen for the spec that was planned. Another M may get another."""
        return self._kernel

    def __call__(
        self,
        a: Matrix | Bound,
        out: torch.Tensor | None = None,
        *,
        epilogue: Bound | None = None,
        ready: Ready | None = None,
    ) -> torch.Tensor:
        """`epilogue` takes the place of the spec's. `ready` goes with `a`, so the spec's is not kept."""
        epilogue = self._epilogue if epilogue is None else epilogue
        spec = GemmSpec(a, self._b, self._bias, **self._options)
        spec.out, spec.epilogue, spec.ready = out, epilogue, ready
        b, bias = self._sources
        if is_tracked(a, self._tracked, bias, out, epilogue):
            return execute_tracked(spec.replace(b=b, bias=bias))
        return execute(spec, self._key if epilogue is None and ready is None else None)


def plan(spec: GemmSpec) -> Plan:
    """Compile now, and bind the memory of `b` and the bias. The result is called as `step(a, out=None)`."""
    return Plan(spec)
