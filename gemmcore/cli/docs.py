"""`gemmcore docs`."""

import fnmatch
from pathlib import Path
from typing import Annotated

import typer

import gemmcore
from gemmcore import GemmError, SpecError
from gemmcore._base.files import write_texts
from gemmcore._selection.registry import plugin_status
from gemmcore.cli import options
from gemmcore.cli.format_page import page_name
from gemmcore.cli.lookup import matching_kernels
from gemmcore.cli.pages import MARK, SHARED, render
from gemmcore.cli.terminal import say


def docs(
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder of pages.")] = Path("docs/kernels"),
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if a page is out of date.")
    ] = False,
    kernels: options.Kernels = None,
) -> None:
    """Write the pages of supported shapes and formats.

    They come from the registered kernels, plugins' too. With --kernel, other kernels keep their pages, and
    their places in the index.
    """
    existing = {
        path.name: path.read_text("utf-8-sig", "replace") for path in out.glob("*.md") if path.is_file()
    }
    generated = {name for name, text in existing.items() if text.startswith(MARK)}
    pages, stale = _wanted(kernels, generated)
    outdated = sorted(name for name in pages.keys() | stale if pages.get(name) != existing.get(name))

    if check:
        for name in outdated:
            say(f"{out / name} is {'missing' if name not in existing else 'out of date'}")
        say("run `gemmcore docs`" if outdated else f"the {len(pages)} pages in {out} are up to date")
        raise typer.Exit(bool(outdated))
    if foreign := sorted(pages.keys() & existing.keys() - generated):
        raise SpecError(
            f"{out / foreign[0]} was not written by `gemmcore docs`; move it, or choose another --out"
        )
    out.mkdir(parents=True, exist_ok=True)
    write_texts({out / name: pages[name] for name in outdated if name in pages})
    for name in outdated:
        if name in stale:
            (out / name).unlink()
        say(f"{'removed' if name in stale else 'wrote'} {out / name}")
    say(f"the {len(pages)} pages in {out} are up to date")


def _wanted(patterns: list[str] | None, generated: set[str]) -> tuple[dict[str, str], set[str]]:
    """The pages to write, and the generated ones to remove, as their kernels are gone."""
    asked = {page_name(kernel) for kernel in matching_kernels(patterns)}
    broken = [f"{name}: {failure}" for name, failure in plugin_status().items() if failure]
    if broken and not patterns:
        raise GemmError(
            f"the pages would lack a broken plugin's kernels ({broken[0]}); mend it, or use --kernel"
        )
    pages = render(
        [kernel for kernel in gemmcore.kernels().values() if page_name(kernel) in asked | generated]
    )
    unknown = generated - pages.keys()
    stale = {
        name
        for name in unknown
        if not broken and any(fnmatch.fnmatch(name.removesuffix(".md"), each) for each in patterns or "*")
    }
    # The index cannot be written again without losing the kernels of a plugin that is not installed here.
    kept = generated if unknown - stale else set()
    return {name: pages[name] for name in [*(set(SHARED) - kept), *asked]}, stale
