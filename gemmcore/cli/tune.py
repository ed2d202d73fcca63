"""`gemmcore tune`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

import gemmcore
from gemmcore import SpecError
from gemmcore._base.devices import device_name, made_current, resolve_device
from gemmcore._base.files import replacing
from gemmcore._selection.registry import target_of
from gemmcore._selection.tuning import SETTING, Entry, Tuning, layer_of, read_tuning
from gemmcore._spec.prepared import as_prepared
from gemmcore.bench.candidates import tuned
from gemmcore.bench.compare import check_timeable
from gemmcore.cli import options
from gemmcore.cli.common import check_writable, print_table, software, with_progress
from gemmcore.cli.problems import Formats, check_model_flags, model_problems, problem_from_shape

TOKENS = tuple(2**power for power in range(12))


def tune(
    config: options.Config = None,
    tp: options.Ranks = None,
    tokens: options.Tokens = None,
    unfused: options.Unfused = False,
    shape: options.Shapes = None,
    format: options.Format = None,
    b_format: options.BFormat = None,
    scale: options.Scale = None,
    quantize_a: options.QuantizeA = None,
    device: options.Device = None,
    out: Annotated[
        Path,
        typer.Option("--out", "-o", dir_okay=False, help="The tuning file. One that exists is added to."),
    ] = Path("gemmcore-tuning.json"),
) -> None:
    """Time every kernel that takes a model's layers, the vendor's too, and write the fastest to a file.

    Without --tokens, M is each power of two up to 2048.
    """
    check_model_flags(config, tp, tokens, unfused)
    where, formats = resolve_device(device), Formats(format, b_format, scale, quantize_a)
    target, out = target_of(where), out.expanduser()
    problems = [problem_from_shape(text, formats) for text in shape or []]
    problems = [as_prepared(each, target) if each.b.is_quantized else each for each in problems]
    if config is not None:
        layers = model_problems(config, tp or 1, [not unfused], formats, target)
        problems += [each.replace(m=m) for each in layers.values() for m in tokens or TOKENS]
    if not problems:
        raise SpecError("give a model's --config, or a --shape")
    for each in problems:
        check_timeable(each)
    check_writable(out)
    tuning = Tuning(version=1, device=device_name(where), target=target, software=software(), entries=())
    earlier = _earlier_entries(out, tuning)

    with made_current(where), torch.no_grad():
        entries = [tuned(each, where) for each in with_progress(list(dict.fromkeys(problems)), "tuning")]
    merged = {(layer_of(each.problem), each.problem.m): each for each in (*earlier, *entries)}
    with replacing(out) as partial:
        partial.write_text(
            tuning.replace(entries=tuple(merged.values())).model_dump_json(indent=1) + "\n", "utf-8"
        )
    headers = "M×N×K", "fastest", "usual", "µs", "usual µs", "the library's µs"
    print_table(headers, (_row(each, where) for each in entries), title=f"on {tuning.device}", text_columns=3)
    print(f"wrote {out}. Set {SETTING} to that file, or call gemmcore.load_tuning.")


def _earlier_entries(path: Path, like: Tuning) -> tuple[Entry, ...]:
    if not path.exists() or not path.stat().st_size:
        return ()
    try:
        found = read_tuning(path)
    except SpecError as error:
        raise SpecError(f"{error}. Move it, or choose another --out") from None
    if (found.device, found.target) != (like.device, like.target):
        raise SpecError(f"{path} is for {found.device}, and this is {like.device}. Choose another --out")
    return found.entries


def _row(entry: Entry, device: torch.device) -> list[str]:
    problem, times = entry.problem, entry.times_us
    usual = gemmcore.explain(problem, target_of(device)).kernel or ""
    library = min((time for name, time in times.items() if name.startswith("torch.")), default=None)
    figures = (f"{each:.1f}" if each else "" for each in (times[entry.kernel], times.get(usual), library))
    return [f"{problem.m}×{problem.n}×{problem.k}", entry.kernel, usual, *figures]
