"""The `gemmcore` command."""

import sys

import typer

from gemmcore import GemmError, SpecError
from gemmcore.cli.bench import bench
from gemmcore.cli.common import console
from gemmcore.cli.conformance import test
from gemmcore.cli.demo import demo
from gemmcore.cli.docs import docs
from gemmcore.cli.doctor import doctor
from gemmcore.cli.explain import explain
from gemmcore.cli.precompile import precompile
from gemmcore.cli.tune import tune

app = typer.Typer(
    help="Matrix multiplication on any GPU, with one numerical contract.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (doctor, explain, bench, tune, precompile, docs, test, demo):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="gemmcore")
    except (GemmError, OSError) as error:
        console(stderr=True).print(f"error: {error}", soft_wrap=True)
        sys.exit(2 if isinstance(error, SpecError) else 1)
