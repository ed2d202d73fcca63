"""`gemmcore docs`."""

from pathlib import Path
from typing import Annotated

import typer

from gemmcore import GemmError, SpecError
from gemmcore._selection.registry import plugin_status
from gemmcore.cli import options
from gemmcore.cli.common import matching_kernels
from gemmcore.cli.pages import MARK, render


def docs(
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder of pages.")] = Path("docs/kernels"),
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if a page is out of date.")
    ] = False,
    kernels: options.Kernels = None,
) -> None:
    """Write the supported-shapes pages from the registered kernels."""
    pages = render(matching_kernels(kernels))
    broken = [f"{name}: {failure}" for name, failure in plugin_status().items() if failure]
    if broken and not kernels:
        raise GemmError(
            f"the pages would lack a broken plugin's kernels ({broken[0]}); mend it, or use --kernel"
        )
    existing = {
        path.name: path.read_text("utf-8-sig", "replace") for path in out.glob("*.md") if path.is_file()
    }
    generated = {name for name, text in existing.items() if text.startswith(MARK)}
    outdated = sorted(name for name in pages.keys() | generated if pages.get(name) != existing.get(name))

    if check:
        for name in outdated:
            print(f"{out / name} is {'missing' if name not in existing else 'out of date'}")
        print("run `gemmcore docs`" if outdated else f"the {len(pages)} pages in {out} are up to date")
        raise typer.Exit(bool(outdated))
    if foreign := sorted(pages.keys() & existing.keys() - generated):
        raise SpecError(
            f"{out / foreign[0]} was not written by `gemmcore docs`; move it, or choose another --out"
        )
    out.mkdir(parents=True, exist_ok=True)
    for name in outdated:
        if name in pages:
            (out / name).write_text(pages[name], "utf-8", newline="\n")
        else:
            (out / name).unlink()
        print(f"{'wrote' if name in pages else 'removed'} {out / name}")
    print(f"the {len(pages)} pages in {out} are up to date")
