"""The `gemmcore` command."""

import sys
import warnings
from typing import Annotated

import typer

from gemmcore import GemmError, SpecError, __version__
from gemmcore._base.text import WIDTH, wrapped
from gemmcore.cli.bench import bench
from gemmcore.cli.conformance import test
from gemmcore.cli.demo import demo
from gemmcore.cli.docs import docs
from gemmcore.cli.doctor import doctor
from gemmcore.cli.explain import explain
from gemmcore.cli.machine_report import report
from gemmcore.cli.precompile import precompile
from gemmcore.cli.terminal import say
from gemmcore.cli.tune import tune

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (doctor, explain, bench, tune, precompile, docs, test, report, demo):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"gemmcore {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """GEMM (matrix multiplication) on any GPU, with one numerical contract."""


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return "\n".join([*wrapped(f"warning: {message}"), ""])


def main() -> None:
    """Run the command. Its exit status is 2 for bad input, and 1 for any other failure."""
    usual, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        app(prog_name="gemmcore", max_content_width=WIDTH)
    except (GemmError, OSError) as error:
        say(f"error: {error}", stderr=True)
        sys.exit(2 if isinstance(error, SpecError) else 1)
    finally:
        warnings.formatwarning = usual
