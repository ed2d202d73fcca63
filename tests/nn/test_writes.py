"""Every write to a quantised weight lands, or is refused."""

import contextlib
import io

import pytest
import torch
from helpers import integers
from safetensors.torch import load_file, save_file
from torch import nn

import gemmcore
from gemmcore import GemmSpec, SpecError, dequantize, quantize
from gemmcore.nn import QuantizedWeight, convert
from gemmcore.testing import check_result, simulate

MODES = [torch.no_grad, torch.inference_mode]


def layer(seed=0, device="cpu", gain=1):
    torch.manual_seed(seed)
    dense = nn.Linear(256, 32, bias=False).to(device, torch.bfloat16)
    dense.weight.data *= gain
    return convert(dense, "mxfp4")


def real(weight):
    return dequantize(weight.prepared, torch.bfloat16)


@pytest.fixture
def repacking(device):
    with simulate("gfx942") if device.type == "cpu" else contextlib.nullcontext():
        yield


WRITES = {
    "rows": lambda w, t: w.data.__setitem__(slice(16), t[:16]),
    "one value": lambda w, t: w.__setitem__((3, 5), 4.0),
    "a sum": lambda w, t: w.data.add_(t),
    "out=": lambda w, t: torch.add(t, 1, out=w),
    "data": lambda w, t: setattr(w, "data", t),
    "zeros": lambda w, t: nn.init.zeros_(w),
    "a list": lambda w, t: torch._foreach_add_([w], [t]),
    "a vector": lambda w, t: nn.utils.vector_to_parameters(t.flatten(), [w]),
}
VIEWS = {
    "narrow": lambda w: w.narrow(0, 0, 16),
    "a slice's data": lambda w: w[:16].data,
    "a chunk": lambda w: w.chunk(2, 1)[1],
    "a row": lambda w: w[3],
    "a transpose's row": lambda w: w.T[3].detach(),
    "flat": lambda w: w.view(-1),
    "every other row": lambda w: w[::2],
    "unbound": lambda w: next(iter(w)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_is_quantised_into_its_memory(write, mode):
    weight, values = layer().weight, integers(32, 256)
    expected, address = real(weight), weight.codes.data_ptr()
    WRITES[write](expected, values)
    with mode():
        WRITES[write](weight, values)
    assert torch.equal(real(weight), dequantize(quantize(expected, "mxfp4"), torch.bfloat16))
    assert weight.codes.data_ptr() == address


def test_rows_that_are_not_written_keep_their_codes():
    codes, scales = integers(32, 128).abs().byte(), torch.rand(32, 2).half()  # as no rounding would choose
    weight = QuantizedWeight(gemmcore.Quantized(codes.clone(), scales.clone(), "int4"), torch.bfloat16)
    weight[:4] = 1
    assert torch.equal(weight.codes[4:], codes[4:]) and torch.equal(weight.scales[4:], scales[4:])
    assert (real(weight)[:4] - 1).abs().max() < 0.1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_to_a_view_is_refused(view, mode):
    weight = layer().weight
    with mode():
        part = VIEWS[view](weight)
        assert (part + 0).tolist() == VIEWS[view](real(weight)).tolist()
        for write in (part.zero_, lambda: part.copy_(part + 1), lambda: part.__setitem__(0, 1)):
            with pytest.raises(SpecError, match="view of a quantised weight"):
                write()
        part.clone().zero_()


@pytest.mark.parametrize("mode", MODES)
def test_a_loader_may_fill_the_state_dict_of_a_repacked_weight(device, repacking, mode):
    own, other = layer(device=device), layer(seed=1, device=device)
    assert hasattr(own.weight.matrix, "layout")
    with mode():
        state, source = own.state_dict(), other.state_dict()
        state["weight"].data.copy_(source["weight"])
        for rows in (slice(16), slice(16, None)):
            state["weight_scale"][rows] = source["weight_scale"][rows]
    assert torch.equal(real(own.weight), real(other.weight))


def test_the_state_dict_of_a_repacked_weight_is_stored_as_plain_tensors(device, repacking, tmp_path):
    state = layer(device=device).state_dict()
    torch.save(state, file := io.BytesIO())
    save_file(state, tmp_path / "weights")
    for stored in (torch.load(io.BytesIO(file.getvalue())), load_file(tmp_path / "weights", str(device))):
        assert all(type(each) is torch.Tensor and each.equal(state[key]) for key, each in stored.items())


def test_a_plan_and_a_graph_see_weights_of_another_magnitude(device, repacking):
    own, other = layer(device=device), layer(seed=1, device=device, gain=1e4)
    x = integers(4, 256, device=device)
    step = gemmcore.plan(GemmSpec(x, own.weight.prepared))
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = own(x)
    own.load_state_dict(other.state_dict())
    check_result(step(x), GemmSpec(x, other.weight.prepared))
    if device.type == "cuda":
        graph.replay()
        check_result(replayed, GemmSpec(x, other.weight.prepared))


@pytest.mark.parametrize("loads", [False, True])
def test_a_write_between_forward_and_backward_is_autograds_error(loads):
    own = layer()
    result = own(integers(4, 256).requires_grad_())
    own.load_state_dict(layer(seed=1).state_dict()) if loads else own.weight.copy_(integers(32, 256))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
