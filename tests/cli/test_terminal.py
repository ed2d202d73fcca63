"""What the commands print fits 100 columns, and users' names in it stay text."""

import json
import warnings

import pytest
from helpers import ROOT, cpu_kernel, integers
from markdown_it import MarkdownIt
from safetensors.torch import save_file

import gemmcore
from gemmcore import Target, Verified
from gemmcore._base.text import wrapped
from gemmcore._problem.problem import plain_problem
from gemmcore.bench.compare import Row, Timing
from gemmcore.bench.report import Report
from gemmcore.bench.tables import MODES
from gemmcore.cli import app, markdown

pytestmark = pytest.mark.usefixtures("quick_timing")

LLAMA = ROOT / "tests/data/llama-3-8b.json"
NAME = "\x1b[2J\x9b\u202e[red]:smile:*x*<b>"
SHOWN = r"\x1b[2J\x9b\u202e[red]:smile:*x*<b>"


def widest(text):
    return max(map(len, text.splitlines()))


def is_printable(text):
    return text.replace("\n", "").isprintable()


def saved_report(path, name="suite", kernel="cuda.decode_quant_sm80", peer="torch._scaled_mm"):
    """With every column, each as wide as a GPU's can be."""
    timings = dict.fromkeys(MODES, Timing(ours_us=1234.5, peer_us=2345.6))
    problem = plain_problem(2048, 28672, 14336, ("bf16", "mxfp4", "bf16")).replace(quantize_a="mxfp4")
    fields = {"kernel": kernel, "prepared_kernel": "cuda.hopper_quant", "peer": peer, "timings": timings}
    row = Row(problem=problem, error=0.5, floor_us=123.4, **fields)
    report = Report(
        device=name, target=Target.preset("sm_90"), software={name: name}, suites={"sweep": [row]}
    )
    path.write_text(report.model_dump_json(), "utf-8")
    return path


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        *([command.callback.__name__, "--help"] for command in app.registered_commands),
        ["doctor", "--all"],
        [
            "explain",
            "-m",
            99,
            "-n",
            4095,
            "-k",
            4096,
            "--format",
            "fp8_e4m3",
            "--bias",
            "--prepared",
            "--all",
        ],
        ["explain", "--config", LLAMA, "--format", "mxfp4", "--target", "sm_80"],
        ["bench", "--shape", "2x64x64", "--device", "cpu"],
        ["bench", "--shape", "2x64x64", "--kernel", "rocm.*"],
        ["tune", "--shape", "2x64x64", "--device", "cpu"],
        ["test", "--device", "cpu", "--case", "values: c"],
        ["test", "--kernel", "acme.*"],
        ["docs"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments[:2])),
)
def test_everything_fits_100_columns(cli, monkeypatch, tmp_path, arguments):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)
    text = cli(*arguments)[1]
    assert widest(text) <= 100, text


def test_a_gpus_table_fits_with_its_names_and_figures_whole(cli, tmp_path):
    text = cli("bench", "--load", saved_report(tmp_path / "report.json"))[1]
    whole = {"2048×28672×14336", "cuda.decode_quant_sm80", "cuda.hopper_quant", "2345.6", "1.900×"}
    assert widest(text) <= 100 and whole <= set(text.split()), text


def test_a_line_breaks_between_clauses_and_never_inside_a_path():
    assert wrapped("  one two; three four five", 18) == ["  one two;", "  three four five"]
    assert wrapped("no /a/very/long/path here", 8) == ["no", "/a/very/long/path", "here"]


def test_a_tensors_name_stays_text(cli, tmp_path):
    save_file({f"{NAME}.weight": integers(8, 16)}, path := tmp_path / "model.safetensors")
    status, text = cli("demo", "--model", path, "--tokens", 1, "--device", "cpu")
    assert (status, is_printable(text), SHOWN[:20] in text, widest(text) <= 100) == (0, True, True, True)
    with pytest.raises(gemmcore.SpecError) as caught:
        gemmcore.load_weight(path, "other")
    assert SHOWN in str(caught.value)
    save_file({f"{NAME}.weight": integers(8, 16).double()}, path)
    assert SHOWN in cli("demo", "--model", path)[1]


def test_a_reports_names_stay_text_in_the_table_the_page_and_the_picture(cli, tmp_path):
    report = saved_report(tmp_path / "report.json", NAME, NAME, NAME)
    page, picture = tmp_path / "figures.md", tmp_path / "a>b#.svg"
    status, text = cli("bench", "--load", report, "--markdown", page, "--plot", picture)
    assert (status, SHOWN in text) == (0, True)
    assert all(map(is_printable, (text, page.read_text("utf-8"), picture.read_text("utf-8"))))
    assert "(<a%3Eb%23.svg>)" in page.read_text("utf-8")


def test_a_plugins_words_stay_text(cli, add_kernels, tmp_path):
    def fail(*_):
        raise RuntimeError(NAME)

    options = {"summary": NAME, "verified": (Verified(NAME, "hardware", NAME),)}
    add_kernels(cpu_kernel(launch=fail), cpu_kernel("acme.other", archs=(NAME,), options=options))
    commands = (
        ["doctor", "--all"],
        ["explain", "-m", 1, "-n", 1, "-k", 1, "--all"],
        ["test", "--kernel", "acme.*", "--case", "values: c"],
    )
    with warnings.catch_warnings(action="ignore"):
        for arguments in commands:
            text = cli(*arguments)[1]
            assert is_printable(text) and SHOWN in text, text
    assert cli("docs", "--out", tmp_path)[0] == 0
    assert all(is_printable(page.read_text("utf-8")) for page in tmp_path.iterdir())


def test_a_warning_fits_and_stays_text(cli, tmp_path, monkeypatch):
    def show(*arguments):
        print(warnings.formatwarning(*arguments[:4]))

    fields = json.loads((ROOT / "tests/data/tuning-v1.json").read_text()) | {"device": NAME}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuning.json").write_text(json.dumps(fields))
    monkeypatch.setenv("GEMMCORE_TUNING", "tuning.json")
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = show  # in place of pytest's recorder
        text = cli("explain", "-m", 1, "-n", 1, "-k", 1)[1]
    assert (is_printable(text), SHOWN in text, widest(text) <= 100) == (True, True, True)


@pytest.mark.parametrize(
    "words", ["# a", "12. a", "- a", "> a", "a | b", "*a* _b_ `c` ~~d~~", "![a](b) <i> &amp;", "a\\", "---"]
)
def test_markdown_shows_exactly_the_words(words):
    opening, inline, _ = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown.text(words))
    assert (opening.tag, [(each.type, each.content) for each in inline.children]) == ("p", [("text", words)])
