"""The ways to ask for a GEMM."""

from typing import Any, cast

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_storage
from gemmcore._dispatch.keys import LOW_ADDRESS, bound_token
from gemmcore._dispatch.routes import check_spec, execute, route_for
from gemmcore._functions.elementwise import SWIGLU, Bound, Elementwise
from gemmcore._spec.operands import changed, tensors_of
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.ready import Ready
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore._torch.operators import OPTIONS
from gemmcore._torch.tracked import execute_tracked, is_layer_tracked, is_tracked
from gemmcore._weights.prepare import Prepared
from gemmcore.formats._plain import check_tensor
from gemmcore.formats._quantized import Matrix


def run(spec: GemmSpec) -> torch.Tensor:
    """Multiply, on the operands' device and its current stream. Returns `spec.out`, or a new tensor."""
    if type(spec) is not GemmSpec:
        if isinstance(spec, MoeSpec):
            return execute_tracked(spec) if is_layer_tracked(spec) else execute(spec)
        if not isinstance(spec, GemmSpec):
            check_spec(spec)
    if is_tracked(spec.a, spec.b, spec.bias, spec.out, spec.epilogue):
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


def moe(
    x: torch.Tensor,
    gate_up: Matrix | Prepared,
    down: Matrix | Prepared,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    activation: Bound | Elementwise = SWIGLU,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    quantize_a: str | None = None,
    a_scale: str | torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """A whole mixture-of-experts (MoE) layer: for each token, the weighted sum of its experts' results.

    x:              [T, H]; the result has its shape and type
    gate_up, down:  [E, 2I, H] and [E, H, I], dense, quantised or prepared; up to 1024 experts
    expert_ids:     int32 or int64 [T, k], with k up to 16. An id outside [0, E) adds nothing
    expert_weights: floats [T, k]
    activation:     a `gated` function, by default SwiGLU; or an `elementwise` one, for gate_up [E, I, H]
    gate_up_bias, down_bias: [E, 2I] and [E, H]
    quantize_a, a_scale: as in `GemmSpec`, for both GEMMs. A static scale has one value, or one for each GEMM

    It never waits for the host, so a graph replays rightly with new routing.
    """
    spec = MoeSpec(
        x,
        gate_up,
        down,
        expert_ids,
        expert_weights,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        quantize_a=quantize_a,
        a_scale=a_scale,
        batch_invariant=batch_invariant,
    )
    return execute_tracked(spec) if is_layer_tracked(spec) else execute(spec)


class Plan:
    """A spec's `b`, bias and options, bound and ready for any `a`. See `plan`."""

    __slots__ = ("_bound", "_kernel", "_key", "_memory", "_source")

    def __init__(self, spec: GemmSpec) -> None:
        if isinstance(spec, MoeSpec):
            raise SpecError("plan takes no MoeSpec, whose routing changes with each call; use gemmcore.moe")
        route = route_for(spec)
        out_dtype = route.dtype if spec.out is not None else spec.out_dtype
        self._bind(spec.replace(a=None, out=None, out_dtype=out_dtype, ready=None), route.kernel.name)

    def _bind(self, source: GemmSpec, kernel: str) -> None:
        # Aliases share the memory, but nobody else can change their shapes, so their key stays true.
        b = changed("b", unwrap(source.b), lambda name, tensor: tensor.detach())
        others = {name: getattr(source, name) for name in ("bias", "a_scale", "offsets")}
        aliases = {name: each.detach() for name, each in others.items() if isinstance(each, torch.Tensor)}
        self._source, self._kernel = source, kernel
        self._bound = source.replace(
            b=Prepared._holding(b) if isinstance(source.b, Prepared) else b, **aliases
        )
        self._key = bound_token(self._bound.replace(epilogue=None))
        # Their storage can still be freed, which the key would not show.
        tensors = *tensors_of("b", b).values(), *aliases.values()
        self._memory = tuple(each for each in tensors if each.numel())

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        source = self._source
        options = {name: getattr(source, name) for name in (*OPTIONS, "a_scale", "offsets")}
        state = {"_sources": (source.b, source.bias), "_epilogue": source.epilogue, "_options": options}
        return None, state | {"_kernel": self._kernel}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        fields, no_a = state[1], cast(Any, None)
        source = GemmSpec(no_a, *fields["_sources"], epilogue=fields["_epilogue"], **fields["_options"])
        self._bind(source, fields["_kernel"])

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
        """Multiply `a`. `epilogue` takes the place of the spec's; the spec's `ready` is not kept."""
        source = self._source
        if epilogue is None:
            epilogue = source.epilogue
        if is_tracked(a, source.b, source.bias, out, epilogue):
            return execute_tracked(source.replace(a=a, out=out, epilogue=epilogue, ready=ready))
        for tensor in self._memory:
            if tensor.data_ptr() < LOW_ADDRESS:
                check_storage("the plan's b or bias", tensor)
        spec = self._bound.replace()
        spec.a, spec.out, spec.epilogue, spec.ready = a, out, epilogue, ready
        return execute(spec, self._key if epilogue is None and ready is None else None)


def plan(spec: GemmSpec) -> Plan:
    """Compile now, and bind the memory of `b`, the bias and any offsets. Call it as `step(a, out=None)`."""
    return Plan(spec)
