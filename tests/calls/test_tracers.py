"""Every tracer and dispatch mode sees the operator, though a kernel writes through pointers."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from helpers import cpu_kernel, integers
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import gemmcore
from gemmcore import GemmSpec, Ready, SpecError

X, OTHER, WEIGHT = integers(3, 16), integers(4, 16)[1:], integers(8, 16)


@pytest.fixture(autouse=True)
def a_kernel_that_no_tracer_can_see(add_kernels):
    def launch(spec, out):
        def read(tensor):
            memory = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
            return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).float()

        result = (read(spec.a) @ read(spec.b).T).bfloat16()
        ctypes.memmove(out.data_ptr(), result.data_ptr(), out.nbytes)

    add_kernels(cpu_kernel(launch=launch))


def layer(x):
    return gemmcore.linear(x, WEIGHT)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda: make_fx(layer)(X),
        lambda: make_fx(layer, pre_dispatch=True)(X),
        lambda: torch.compile(layer, fullgraph=True, backend="eager"),
    ],
)
def test_a_trace_computes_the_new_result(trace):
    assert gemmcore.explain(GemmSpec(X, WEIGHT)).kernel == "acme.gemm"
    assert torch.equal(trace()(OTHER), F.linear(OTHER, WEIGHT))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda: torch.jit.trace(layer, X), lambda: torch.fx.symbolic_trace(layer)])
def test_the_older_tracers_compute_it_too_or_name_the_operator(trace):
    try:
        traced = trace()
    except SpecError as error:
        assert "gemmcore::gemm" in str(error)
    else:
        assert torch.equal(traced(OTHER), F.linear(OTHER, WEIGHT))


def test_quantising_is_traced_too():
    def round_trip(x):
        return gemmcore.dequantize(gemmcore.quantize(x, "fp8"))

    assert torch.equal(make_fx(round_trip)(X)(OTHER), round_trip(OTHER))


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_one_operator_or_an_error_that_names_it():
    ready = Ready(torch.ones(1, dtype=torch.int32), 4)
    with Log() as log:
        result = layer(X)
        with pytest.raises(SpecError, match="gemmcore::gemm takes no ready="):
            gemmcore.run(GemmSpec(X, WEIGHT, ready=ready))
    assert log.names[0] == "gemmcore::gemm" and torch.equal(result, F.linear(X, WEIGHT))


def test_fake_tensors_get_a_fake_result():
    with FakeTensorMode():
        result = gemmcore.linear(torch.empty(3, 16), torch.empty(8, 16))
    assert (type(result).__name__, result.shape) == ("FakeTensor", (3, 8))
