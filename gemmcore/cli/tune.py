"""`gemmcore tune`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

import gemmcore
from gemmcore import SpecError
from gemmcore._base.devices import device_name, made_current, resolve_device
from gemmcore._base.files import check_writable
from gemmcore._selection.registry import target_of
from gemmcore._selection.tuning import SETTING, Entry, Tuning, check_extendable, extend_tuning
from gemmcore._weights.prepare import as_prepared
from gemmcore.bench.candidates import tuned
from gemmcore.bench.compare import check_timeable
from gemmcore.cli import options
from gemmcore.cli.lookup import software
from gemmcore.cli.problems import Formats, check_model_flags, model_problems, problem_from_shape
from gemmcore.cli.terminal import print_table, say, with_progress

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
    a_scale: options.AScale = None,
) -> None:
    """Autotune: write each layer's fastest kernel to a file.

    It checks and times every kernel that takes a layer, the vendor's library too.
    Without --tokens, M is each power of two up to 2048.
    """
    check_model_flags(config, tp, tokens, unfused)
    where, formats = resolve_device(device), Formats(format, b_format, scale, quantize_a, a_scale)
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
    try:
        check_extendable(out, tuning)
    except SpecError as error:
        raise SpecError(f"{error}. Move it, or choose another --out") from None

    with made_current(where), torch.no_grad():
        entries = [tuned(each, where) for each in with_progress(list(dict.fromkeys(problems)), "tuning")]
    headers = "M×N×K", "fastest", "usual", "µs", "usual µs", "the library's µs"
    print_table(headers, (_row(each, where) for each in entries), title=f"on {tuning.device}", text_columns=3)
    extend_tuning(out, tuning.replace(entries=tuple(entries)))
    say(f"wrote {out}. Set {SETTING} to that file, or call gemmcore.load_tuning.")


def _row(entry: Entry, device: torch.device) -> list[str]:
    problem, times = entry.problem, entry.times_us
    usual = gemmcore.explain(problem, target_of(device)).kernel or ""
    library = min((time for name, time in times.items() if name.startswith("torch.")), default=None)
    figures = (f"{each:.1f}" if each else "" for each in (times[entry.kernel], times.get(usual), library))
    return [f"{problem.m}×{problem.n}×{problem.k}", entry.kernel, usual, *figures]
