"""`gemmcore explain`."""

import json
from typing import Annotated

import typer

import gemmcore
from gemmcore import SpecError
from gemmcore._target import PRESETS
from gemmcore.cli.common import FORMAT_HELP, BFormatOption, QuantizeOption, ScaleOption
from gemmcore.cli.problems import problem_from_flags, read_problem


def explain(
    problem: Annotated[
        typer.FileBinaryRead | None,
        typer.Argument(help="A file with a problem's JSON; - for standard input."),
    ] = None,
    m: Annotated[int | None, typer.Option("--m", "-m", help="Rows of a (tokens).")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", help="Rows of b (outputs).")] = None,
    k: Annotated[int | None, typer.Option("--k", "-k", help="The shared length.")] = None,
    format: Annotated[
        str | None, typer.Option("--format", "--dtype", help=f"{FORMAT_HELP} Default: bf16.")
    ] = None,
    out_format: Annotated[str | None, typer.Option(help="The result's format.")] = None,
    batch: Annotated[int | None, typer.Option(help="The size of a batch.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias of shape [N].")] = False,
    prepared: Annotated[bool, typer.Option("--prepared", help="b comes from prepare.")] = False,
    split_k: Annotated[int | None, typer.Option(help="Force this many splits of K.")] = None,
    fp16_sums: Annotated[bool, typer.Option("--fp16-sums", help="Allow sums in fp16.")] = False,
    target: Annotated[str | None, typer.Option(help=f"{', '.join(PRESETS)}. Default: this machine.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    b_format: BFormatOption = None,
    scale: ScaleOption = None,
    quantize_a: QuantizeOption = None,
) -> None:
    """Say which kernel would run a problem, and why no other would."""
    if problem is not None:
        if (
            bias
            or prepared
            or fp16_sums
            or any(
                flag is not None
                for flag in (m, n, k, format, out_format, batch, split_k, b_format, scale, quantize_a)
            )
        ):
            raise SpecError("give the problem as JSON or as flags, not both")
        described = read_problem(problem)
    elif m is None or n is None or k is None:
        raise SpecError("give --m, --n and --k, or a file with a problem's JSON")
    else:
        described = problem_from_flags(
            m,
            n,
            k,
            format or "bf16",
            out_format,
            bias=bias,
            batch=batch,
            b_format=b_format,
            scale=scale,
            quantize_a=quantize_a,
            prepared=prepared,
            split_k=split_k,
            fp16_sums=fp16_sums,
        )
    found = gemmcore.explain(described, target)
    fields = {"problem": found.problem.model_dump(), "target": found.target.model_dump()}
    print(json.dumps(vars(found) | fields, indent=2) if as_json else found)
