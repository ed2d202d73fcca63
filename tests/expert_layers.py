"""Small layers of experts, and what they must give, by a loop that shares nothing with gemmcore."""

import torch
import torch.nn.functional as F

import gemmcore

E, H, WIDTH = 6, 128, 64

RECIPES = {
    "dense": lambda w: w,
    "prepared": gemmcore.prepare,
    "fp8 blocks": lambda w: gemmcore.quantize(w, "fp8_e4m3", scale="block"),
    "int8": lambda w: gemmcore.prepare(gemmcore.quantize(w, "int8", scale="tensor")),
    "int4": lambda w: gemmcore.quantize(w, "int4", group_size=32, zero_point=True),
    "nvfp4": lambda w: gemmcore.quantize(w, "nvfp4"),
    "mxfp8": lambda w: gemmcore.quantize(w, "mxfp8"),
    "mxfp4": lambda w: gemmcore.prepare(gemmcore.quantize(w, "mxfp4")),
}


def normal(*shape, scale=1.0, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return (torch.randn(shape, generator=generator) * scale).to(device, dtype)


def layer(tokens=9, top_k=3, **like):
    """The positional arguments of `moe`."""
    weights, ids = (
        normal(tokens, E, dtype=torch.float32, device=like.get("device", "cpu")).softmax(-1).topk(top_k)
    )
    gate_up, down = (
        normal(E, 2 * WIDTH, H, scale=H**-0.5, **like),
        normal(E, H, WIDTH, scale=WIDTH**-0.5, **like),
    )
    return normal(tokens, H, **like), gate_up, down, ids, weights


def swiglu(sums):
    gate, up = sums.chunk(2, -1)
    return F.silu(gate) * up


def real(weight):
    return weight.double() if isinstance(weight, torch.Tensor) else gemmcore.dequantize(weight, torch.float64)


def by_a_loop(x, gate_up, down, ids, weights, activation=swiglu, biases=None):
    gate_up, down, rows = real(gate_up), real(down), []
    for token, own_ids, own_weights in zip(x.double(), ids.tolist(), weights, strict=True):
        total = torch.zeros_like(token)
        for expert, weight in zip(own_ids, own_weights, strict=True):
            if 0 <= expert < len(down):
                first, second = (each[expert] for each in biases) if biases else (0, 0)
                total = total + weight * (down[expert] @ activation(gate_up[expert] @ token + first) + second)
        rows.append(total)
    return torch.stack(rows)


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())
