import pytest
import torch
from helpers import integers
from torch.autograd import forward_ad

import gemmcore
from gemmcore import GemmSpec, SpecError


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 8), (5, 8), (5,)),
        ((8,), (5, 8), (5,)),
        ((2, 3, 8), (5, 8), (3, 1)),
        ((3, 8), (2, 5, 8), ()),
        ((8,), (2, 5, 8), (2, 5)),
    ],
)
@pytest.mark.parametrize("planned", [False, True])
def test_gradients_match_torch(device, shapes, planned):
    ours = [integers(*shape, dtype=torch.float16, device=device).requires_grad_() for shape in shapes]
    a, b, bias = theirs = [tensor.detach().double().requires_grad_() for tensor in ours]
    result = gemmcore.plan(GemmSpec(*ours))(ours[0]) if planned else gemmcore.linear(*ours)
    weights = integers(*result.shape, dtype=torch.float16, device=device)
    result.backward(weights)
    (a @ b.mT + bias).backward(weights.double())
    for found, expected in zip(ours, theirs, strict=True):
        assert torch.equal(found.grad.double(), expected.grad)


def test_a_gradient_survives_a_cached_call_without_one():
    x, weight = integers(2, 8), torch.nn.Parameter(integers(4, 8))
    with torch.no_grad():
        assert not gemmcore.linear(x, weight).requires_grad
    gemmcore.linear(x, gemmcore.prepare(weight)).sum().backward()
    assert torch.equal(weight.grad, x.sum(0).expand(4, 8))


def test_out_cannot_record_a_gradient():
    spec = GemmSpec(integers(2, 8).requires_grad_(), integers(4, 8), out=integers(2, 4))
    with pytest.raises(SpecError, match="a requires grad"):
        gemmcore.run(spec)
    with torch.inference_mode():
        assert gemmcore.run(spec) is spec.out


def test_overwriting_a_saved_tensor_is_noticed(device):
    saved, leaf = integers(2, 8, device=device), integers(2, 8, device=device).requires_grad_()
    loss = (saved * leaf).sum()
    gemmcore.run(GemmSpec(integers(2, 8, device=device), integers(8, 8, device=device), out=saved))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_forward_mode_tangent_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(SpecError, match="a has a forward-mode tangent"):
        gemmcore.linear(forward_ad.make_dual(integers(2, 8), integers(2, 8)), integers(4, 8))
