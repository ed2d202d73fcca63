"""`gemmcore explain`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import gemmcore
from gemmcore import Explanation, Problem, SpecError, Target
from gemmcore._problem.support import describe_formats
from gemmcore._weights.prepare import as_prepared
from gemmcore.cli import options
from gemmcore.cli.lookup import resolve_target
from gemmcore.cli.model import Layer
from gemmcore.cli.problems import (
    Formats,
    check_model_flags,
    model_problems,
    problem_from_flags,
    read_problem,
    with_experts,
)
from gemmcore.cli.terminal import print_table, say

TOKENS = (1, 16, 256, 4096)


def explain(
    problem: Annotated[
        typer.FileBinaryRead | None,
        typer.Argument(help="A file with a problem's JSON; - for standard input."),
    ] = None,
    m: Annotated[int | None, typer.Option("--m", "-m", help="Rows of a (tokens).")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", help="Rows of b (outputs).")] = None,
    k: Annotated[int | None, typer.Option("--k", "-k", help="The length that a and b share.")] = None,
    format: options.Format = None,
    out_format: Annotated[str | None, typer.Option(help="The result's format.")] = None,
    batch: Annotated[int | None, typer.Option(help="The size of a batch.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias of shape [N].")] = False,
    prepared: Annotated[bool, typer.Option("--prepared", help="b comes from prepare.")] = False,
    split_k: Annotated[int | None, typer.Option(help="Force this many splits of K.")] = None,
    fp16_sums: Annotated[bool, typer.Option("--fp16-sums", help="Allow an fp16 accumulator.")] = False,
    target: options.Target = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    b_format: options.BFormat = None,
    scale: options.Scale = None,
    quantize_a: options.QuantizeA = None,
    batch_invariant: options.BatchInvariant = False,
    config: options.Config = None,
    tp: options.Ranks = None,
    tokens: options.Tokens = None,
    unfused: options.Unfused = False,
    all_kernels: options.AllKernels = False,
    a_scale: options.AScale = None,
    experts: Annotated[int | None, typer.Option(help="E, for a grouped GEMM or a MoE layer.")] = None,
    top_k: Annotated[
        int | None, typer.Option(help="With --experts, a MoE layer with SwiGLU: N is 2I, and K is H.")
    ] = None,
) -> None:
    """Say which kernel would run a GEMM, and why no other would.

    With --config, say which would run each of a model's layers.
    """
    check_model_flags(config, tp, tokens, unfused)
    formats, where = Formats(format, b_format, scale, quantize_a, a_scale), resolve_target(target)
    of_one_problem = (
        bias or prepared or fp16_sums or {m, n, k, out_format, batch, split_k, experts, top_k} != {None}
    )
    if top_k is not None and experts is None:
        raise SpecError("--top-k describes a MoE layer; give its --experts")
    if config is not None:
        if problem is not None or of_one_problem:
            raise SpecError("--config gives the layers' sizes and biases itself; for M use --tokens")
        layers = model_problems(
            config, tp or 1, [not unfused], formats, where, batch_invariant=batch_invariant
        )
        return _explain_model(layers, tokens or TOKENS, where if target else None, as_json)
    if problem is not None:
        if of_one_problem or any(formats) or batch_invariant:
            raise SpecError("give the problem as JSON or as flags, not both")
        described = read_problem(problem)
    elif m is None or n is None or k is None:
        raise SpecError("give --m, --n and --k, a file with a problem's JSON, or a model's --config")
    else:
        rest = {"split_k": split_k, "fp16_sums": fp16_sums, "batch_invariant": batch_invariant}
        described = problem_from_flags(m, n, k, formats, out_format, bias=bias, batch=batch, **rest)
        described = described if experts is None else with_experts(described, experts, top_k)
        described = as_prepared(described, where) if prepared else described
    found = gemmcore.explain(described, target)
    if as_json:
        return print(json.dumps(_fields(found), indent=2), flush=True)
    text = found.describe(all_kernels=all_kernels)
    say(text if text == found.describe(all_kernels=True) else f"{text} {options.ALL_KERNELS_HINT}")


def _explain_model(
    layers: dict[Layer, Problem], tokens: Sequence[int], target: Target | None, as_json: bool
) -> None:
    found = {
        layer: [gemmcore.explain(problem.replace(m=m), target) for m in tokens]
        for layer, problem in layers.items()
    }
    if as_json:
        records = [{"layer": layer.name} | _fields(each) for layer, row in found.items() for each in row]
        return print(json.dumps(records, indent=2), flush=True)
    first = next(iter(found.values()))[0]
    # M goes down the page, as there is room for only a few kernels' names across it.
    rows = [
        [*(("", "", "") if index else (layer.name, str(layer.n), str(layer.k))), str(m), str(each.kernel)]
        for layer, row in found.items()
        for index, (m, each) in enumerate(zip(tokens, row, strict=True))
    ]
    title = f"{describe_formats(first.problem.formats)} on {first.target.arch}"
    print_table(["layer", "N", "K", "M", "kernel"], rows, title=title)


def _fields(found: Explanation) -> dict[str, Any]:
    return vars(found) | {"problem": found.problem.model_dump(), "target": found.target.model_dump()}
