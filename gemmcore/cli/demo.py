"""`gemmcore demo`."""

import statistics
from typing import Annotated

import torch
import typer

from gemmcore import GemmSpec, SpecError
from gemmcore._base.devices import device_name, made_current, resolve_device
from gemmcore.bench.compare import compare
from gemmcore.bench.peers import peer_for
from gemmcore.bench.suites import LLAMA_3_8B, SMOLLM2_135M
from gemmcore.cli import options
from gemmcore.cli.answer import DEFAULT_MODEL, answer
from gemmcore.cli.layer import Matrix, load_layer
from gemmcore.cli.terminal import print_table, say, with_progress
from gemmcore.testing import error_bound, oracle


def demo(
    model: Annotated[
        str | None,
        typer.Option(help="A safetensors file, a folder, or a Hugging Face name. Default: random weights."),
    ] = None,
    layer: Annotated[int, typer.Option(min=0, help="Which of the model's layers.")] = 0,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="M. Repeatable. Default: 1 and 16.")
    ] = None,
    device: options.Device = None,
    prompt: Annotated[
        str | None,
        typer.Option(help=f"Load the whole model, by default {DEFAULT_MODEL}, and let it answer this."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="With --prompt: quantise a float model as it loads.")
    ] = None,
) -> None:
    """Run one decoder layer's GEMMs beside torch's, or generate text.

    It shows each GEMM's kernel, error and time.
    """
    where = resolve_device(device)
    if prompt is not None:
        if layer or tokens:
            raise SpecError("--prompt runs the whole model, and takes no --layer or --tokens")
        return answer(model or DEFAULT_MODEL, format, prompt, where)
    if format is not None:
        raise SpecError("--format needs --prompt; `gemmcore bench` times single quantised GEMMs")
    torch.manual_seed(0)
    source, matrices = (
        (f"layer {layer} of {model}", load_layer(model, layer)) if model else _random_layer(where)
    )
    specs = [(matrix.name, _spec(matrix, m, where)) for m in tokens or (1, 16) for matrix in matrices]
    rows, speedups, kernels = [], [], set()
    with made_current(where):
        for name, spec in with_progress(specs, "timing"):
            row = compare(spec)
            timing, problem = row.timings["plain"], row.problem
            peer_error = ((peer_for(spec, [spec.b]).call(0) - oracle(spec)).abs() / error_bound(spec)).max()
            sizes = f"{problem.m}×{problem.n}×{problem.k}"
            figures = (
                f"{row.error:.2f}",
                f"{peer_error:.2f}",
                f"{timing.ours_us:.1f}",
                f"{timing.peer_us:.1f}",
            )
            rows.append((name, sizes, row.kernel, *figures, f"{timing.speedup:.2f}×"))
            speedups.append(timing.speedup)
            kernels.add(row.kernel)

    recorded = all(matrix.inputs is not None for matrix in matrices)
    title = f"{source}, {'recorded' if recorded else 'random'} activations, on {device_name(where)}"
    headers = ("matrix", "M×N×K", "kernel", "error", "torch's", "µs", "torch's", "speed-up")
    print_table(headers, rows, title=title, text_columns=3)
    say(f"Geometric mean against F.linear: {statistics.geometric_mean(speedups):.2f}×.")
    say("Errors are the worst against float64, as a share of the contract's bound: up to 1 is right.")
    if any(name.startswith("torch.") for name in kernels):
        say("Rows on torch.* keep the contract with torch's own kernels; `gemmcore explain` says why.")


def _random_layer(device: torch.device) -> tuple[str, list[Matrix]]:
    model, sizes = ("SmolLM2-135M", SMOLLM2_135M) if device.type == "cpu" else ("Llama-3-8B", LLAMA_3_8B)
    matrices = [
        Matrix(name, torch.randn(n, k, dtype=torch.bfloat16, device=device).mul_(k**-0.5))
        for name, (n, k) in zip(("qkv", "attention output", "gate and up", "down"), sizes, strict=True)
    ]
    return f"random weights in {model}'s shapes", matrices


def _spec(matrix: Matrix, m: int, device: torch.device) -> GemmSpec:
    weight, bias = matrix.weight, matrix.bias
    if bias is not None and bias.shape == weight.shape[1:] != weight.shape[:1]:
        weight = weight.T  # stored as [K, N], as GPT-2's are
    k = weight.shape[1]
    inputs = torch.randn(m, k) if matrix.inputs is None else matrix.inputs
    if inputs.dim() != 2 or len(inputs) < m:
        raise SpecError(
            f"{matrix.name}.input has shape {list(inputs.shape)}; {m} tokens need [{m} or more, {k}]"
        )
    # Clones, as the last rows may start at any offset.
    a, b = (tensor.to(device, weight.dtype).contiguous().clone() for tensor in (inputs[-m:], weight))
    return GemmSpec(a, b, None if bias is None else bias.to(device, weight.dtype))
