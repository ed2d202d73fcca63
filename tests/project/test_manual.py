"""The README and the docs: their Python runs, their commands parse, and their links lead somewhere.

A page's Python blocks run in order, in one namespace that starts with the names of snippets.py. One that
follows the comment in NEEDS_GPU runs only on a GPU, and is only compiled elsewhere. One after
NEEDS_HUB runs with the tests of real models.
"""

import collections
import functools
import json
import multiprocessing
import re
import shlex
import tomllib
from concurrent.futures import ProcessPoolExecutor
from urllib.parse import unquote

import pytest
import snippets
import typer
from helpers import ROOT
from markdown_it import MarkdownIt

from gemmcore.cli import app

NEEDS_GPU = "<!-- needs: gpu -->"
NEEDS_HUB = "<!-- needs: the hub -->"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
PLUGINS = [ROOT / "examples", *(each.parent for each in ROOT.glob("examples/*/pyproject.toml"))]


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def fences(page, language):
    return [each for each in tokens(page) if each.type == "fence" and each.info == language]


def inline(page, *kinds):
    return [child for each in tokens(page) for child in each.children or () if child.type in kinds]


def needs(page, fence):
    return page.read_text("utf-8").splitlines()[fence.map[0] - 1].strip()


def named(page):
    return str(page.relative_to(ROOT))


def python_cases():
    for page in (page for page in PAGES if fences(page, "python")):
        yield pytest.param(page, False, id=named(page))
        if any(needs(page, each) == NEEDS_GPU for each in fences(page, "python")):
            yield pytest.param(page, True, id=f"{named(page)}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "on_gpu"), list(python_cases()))
def test_the_python_runs(page, on_gpu, tmp_path):
    sources = []
    for fence in fences(page, "python"):
        source = "\n" * (fence.map[0] + 1) + fence.content  # so that a traceback has the page's lines
        compile(source, page, "exec")
        if needs(page, fence) != NEEDS_HUB and (on_gpu or needs(page, fence) != NEEDS_GPU):
            sources.append(source)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as process:
        process.submit(snippets.run, str(page), sources, tmp_path, list(map(str, PLUGINS))).result()


def command_lines(page):
    lines = [line for each in fences(page, "sh") for line in each.content.replace("\\\n", " ").splitlines()]
    lines += [
        each.content
        for each in inline(page, "code_inline")
        if each.content.startswith(("gemmcore ", "make "))
    ]
    return [shlex.split(line, comments=True) for line in lines]


def check_arguments(arguments):
    """Their syntax only: the files that they name need not exist."""
    group = typer.main.get_command(app)
    command = group if arguments[0].startswith("-") else group.commands[arguments.pop(0)]
    _, left_over, _ = command.make_parser(typer.Context(command)).parse_args(arguments)
    assert not left_over


@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(page)], ids=named)
def test_the_commands_parse(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.M)
    for words in filter(None, command_lines(page)):
        if "gemmcore" in words[:-1] and "vllm" not in words:  # tests/serving parses those
            check_arguments(words[words.index("gemmcore") + 1 :])
        assert words[0] != "make" or words[1] in targets, words
        assert all((ROOT / word).exists() for word in words if word.startswith(("examples/", "tests/"))), (
            words
        )


def test_a_wrong_command_does_not_parse():
    for wrong in (["explain", "--no-such-flag"], ["doctor", "spare"], ["bench", "--suite"], ["nothing"]):
        with pytest.raises(Exception, match=wrong[-1]):
            check_arguments(wrong[:])


@pytest.mark.parametrize(("language", "parse"), [("json", json.loads), ("toml", tomllib.loads)])
def test_the_data_parses(language, parse):
    found = [parse(each.content) for page in PAGES for each in fences(page, language)]
    assert found and all(found)


def anchors(page):
    """As GitHub makes them."""
    pairs = zip(tokens(page), tokens(page)[1:], strict=False)
    titles = (
        "".join(part.content for part in text.children) for tag, text in pairs if tag.type == "heading_open"
    )
    counts = collections.Counter(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{index}" if index else slug for slug, count in counts.items() for index in range(count)}


def links(page):
    """To files of the project: each file, and the heading in it if any."""
    targets = (
        unquote(each.attrs.get("href") or each.attrs["src"]) for each in inline(page, "link_open", "image")
    )
    parts = (target.partition("#") for target in targets if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def test_the_links_resolve():
    broken = [
        f"{named(page)}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert [page.name for page in ROOT.glob("docs/*.md") if page.resolve() not in listed] == []
