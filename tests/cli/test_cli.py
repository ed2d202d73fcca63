import json
import re
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, cpu_kernel, integers
from safetensors.torch import save_file

import gemmcore
from gemmcore import Problem, Verified
from gemmcore._problem.problem import plain_problem
from gemmcore.bench.report import Report
from gemmcore.cli import toolchain
from gemmcore.cli.pages import SHARED
from gemmcore.testing import Outcome

SIZES = ("--m", 4, "--n", 4096, "--k", 4096)


pytestmark = pytest.mark.usefixtures("quick_timing")


def wrong_kernel():
    return cpu_kernel(launch=lambda spec, out: out.zero_())


def test_doctor(cli, add_kernels):
    status, text = cli("doctor")
    assert (status, "right, by torch.matmul" in text, "rocm.gemv" in text) == (0, True, False)
    assert text.index("torch.matmul  ") < text.index("of rocm.*") < text.index("kernel cache")
    assert all(name in cli("doctor", "--all")[1] for name in ("cuda.decode", "rocm.gemv"))
    add_kernels(wrong_kernel())
    status, text = cli("doctor")
    assert (status, "FAILED: wrong result" in text) == (1, True)


@pytest.mark.parametrize(
    ("cuda", "packages", "finding"),
    [
        ("13.0", {"cupy-cuda12x": "14.2.0"}, "built for CUDA 13, but cupy-cuda12x is for CUDA 12"),
        ("12.8", {"cupy-cuda13x": "14.2.0"}, "built for CUDA 12, but cupy-cuda13x is for CUDA 13"),
        ("13.0", {"nvidia-cuda-nvrtc-cu12": "12.9.86"}, "nvidia-cuda-nvrtc-cu12 is for CUDA 12"),
        ("13.0", {"cupy-cuda12x": "14.2.0", "cupy-cuda13x": "14.2.0"}, "overwrite each other"),
        ("13.0", {"cupy-cuda13x": "14", "nvidia-cuda-nvrtc": "13.5", "nvidia-cuda-nvrtc-cu12": "12.9"}, None),
        (None, {"cupy-cuda12x": "14.2.0"}, None),
    ],
)
def test_doctor_names_a_compiler_for_another_cuda(cli, monkeypatch, cuda, packages, finding):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(toolchain, "_packages", lambda: packages)
    text = cli("doctor")[1]
    assert finding in text if finding else "Mismatch" not in text


def test_version(cli):
    assert cli("--version") == (0, f"gemmcore {gemmcore.__version__}\n")


def test_explain_leads_with_this_targets_kernels(cli):
    text = cli("explain", *SIZES, "--target", "gfx942")[1]
    found = gemmcore.explain(Problem(m=4, n=4096, k=4096), "gfx942")
    own = {name for name, kernel in gemmcore.kernels().items() if kernel.support.runs_on("gfx942")}
    listed = re.findall(r"^(\w+\.\w+)  ", text, re.MULTILINE)
    assert (listed[0], set(listed)) == (found.kernel, own) and "of cuda.*" in text.splitlines()[-1]
    assert text.rindex("could run") < text.index("needs")
    text = cli("explain", *SIZES, "--target", "gfx942", "--all")[1]
    assert re.findall(r"^(\w+\.\w+)  ", text, re.MULTILINE)[: len(own)] == listed
    assert found.refusals.keys() == gemmcore.kernels().keys() - {found.kernel}
    assert all(name in text for name in found.refusals)


def test_a_pinned_kernel_of_another_architecture_still_gives_its_reason():
    x = integers(4, 64)
    with pytest.raises(gemmcore.UnsupportedError, match=r"rocm\.gemv +the architecture is cpu"):
        gemmcore.run(gemmcore.GemmSpec(x, x, kernel="rocm.gemv"))


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("--target H100 --format fp8", "--target sm_90 --format fp8_e4m3"),
        ("--target mi300x --b-format FP8", "--target gfx942 --b-format float8_e4m3fn"),
        (
            "--target h100 --b-format fp8 --quantize-a fp8",
            "--target sm_90 --b-format fp8 --quantize-a fp8_e4m3",
        ),
    ],
)
def test_gpus_and_formats_by_their_usual_names(cli, short, full):
    found = cli("explain", *SIZES, "--json", *short.split())
    assert found[0] == 0 and found == cli("explain", *SIZES, "--json", *full.split())


@pytest.mark.parametrize(
    ("flags", "scales", "result"),
    [
        ("--format int8", [None, None], "int32"),
        ("--format int8 --scale tensor", ["tensor", "tensor"], "bf16"),
        ("--format fp16 --b-format int8", [None, "row"], "fp16"),
        ("--format fp8 --scale block", ["group", "block"], "bf16"),
        ("--format mxfp4", [None, None], "bf16"),
    ],
)
def test_flags_give_each_operand_its_scaling(cli, flags, scales, result):
    problem = json.loads(cli("explain", *SIZES, "--json", *flags.split())[1])["problem"]
    assert ([problem[role]["scale"] for role in "ab"], problem["out"]["format"]) == (scales, result)


def test_explain_from_flags(cli):
    status, text = cli("explain", *SIZES, "--format", "float16", "--bias", "--target", "sm_90", "--json")
    found = json.loads(text)
    assert (status, found["kernel"], found["problem"]["bias"]["format"]) == (0, "cuda.hopper", "fp16")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_explain_from_json(cli, tmp_path, encoding):
    path = tmp_path / "problem.json"
    path.write_text(Problem(m=4, n=4096, k=4096).model_dump_json(indent=2), encoding, newline="\r\n")
    assert cli("explain", path, "--target", "sm_90") == cli("explain", *SIZES, "--target", "sm_90")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[1]", "valid dictionary"),
        ('{"m": 1, "n": 2}', "k: Field required"),
        ('{"m": 1, "m": 2}', "'m' is given twice"),
        ('{"m": -1, "n": 2, "k": 3}', "m: Input should be greater than or equal to 0 (found -1)"),
        ('{"m": 1, "n": 2, "k": 3, "bais": null}', "bais: Extra inputs"),
        ('{"m": 1, "n": 2, "k": 3, "version": 99}', "version"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_problem_file(cli, tmp_path, text, cause):
    (tmp_path / "problem.json").write_text(text)
    status, printed = cli("explain", tmp_path / "problem.json")
    assert (status, cause in printed, "problem.json" in printed) == (2, True, True), printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["explain", "--m", 1], "give --m, --n and --k"),
        (["explain", *SIZES, "--format", "fp64"], "format is 'fp64'"),
        (["explain", *SIZES, "--target", "h1000"], "target is 'h1000'"),
        (["explain", *SIZES, "--format", "uint8"], "format is 'uint8'"),
        (["explain", *SIZES, "--format", "mxfp4", "--scale", "row"], "--scale applies to"),
        (["bench", "--shape", "4x4"], "write MxNxK"),
        (["bench", "--shape", "0x4x4"], "nothing to time"),
        (["bench", "--shape", "1x9999999x9999999"], "too large"),
        (["bench", "--suite", "decoder"], "suite is 'decoder'"),
        (["bench", "--json", "no/such/folder.json"], "cannot write"),
        (["bench", "--device", "cuda:99"], "device is 'cuda:99'"),
        (["test", "--kernel", "acme.*"], "no kernel is named"),
        (["demo", "--format", "fp8"], "needs --prompt"),
        (["demo", "--prompt", "Hello", "--tokens", "3"], "takes no --layer or --tokens"),
        (["demo", "--model", "missing.safetensors"], "no file or folder"),
        (["demo", "--model", ROOT / "pyproject.toml"], "not a whole safetensors file"),
    ],
)
def test_bad_arguments(cli, arguments, cause):
    status, text = cli(*arguments)
    assert (status, cause in text) == (2, True), text


def test_bench_writes_a_table_and_json(cli, tmp_path, device):
    path = tmp_path / "results.json"
    status, text = cli(
        "bench", "--shape", "4x64x128", "--shape", "32×64×64", "--device", device, "--json", path
    )
    rows = Report.model_validate_json(path.read_bytes()).suites["own shapes"]
    assert (status, [row.problem.m for row in rows]) == (0, [4, 32])
    assert all(row.kernel in text and row.timings["plain"].ours_us > 0 for row in rows)
    assert ("prepared" in rows[0].timings) == (device.type == "cuda")


def test_bench_times_no_wrong_result(cli, add_kernels, tmp_path):
    command = "bench", "--shape", "4x64x128", "--device", "cpu", "--json", tmp_path / "old.json"
    assert cli(*command)[0] == 0
    old = (tmp_path / "old.json").read_text()
    add_kernels(wrong_kernel())
    status, text = cli(*command)
    assert (status, "wrong result" in text, (tmp_path / "old.json").read_text()) == (1, True, old)


def all_but_16_products(spec, out):
    a, b = (gemmcore.dequantize(each)[:, 16:] for each in (spec.a, spec.b))
    out.copy_(a @ b.T)


FP8_KERNEL = {"formats": (("fp8_e4m3", "fp8_e4m3", "bf16"),), "a_scales": ("row",), "b_scales": ("row",)}


def test_bench_rejects_zeros_where_fp16_sums_are_allowed(cli, add_kernels, tmp_path):
    add_kernels(cpu_kernel(launch=lambda spec, out: out.zero_(), formats=(("fp16",) * 3,), fp16_sums=True))
    problem = plain_problem(2, 8, 4096, ("fp16",) * 3).replace(fp16_sums=True)
    (path := tmp_path / "problem.json").write_text(problem.model_dump_json())
    status, text = cli("bench", "--problem", path, "--device", "cpu")
    assert (status, "wrong result" in text) == (1, True)


def test_bench_and_tune_reject_a_few_lost_products(cli, add_kernels, tmp_path):
    add_kernels(cpu_kernel(launch=all_but_16_products, **FP8_KERNEL))
    flags = "--shape", "2x8x14336", "--format", "fp8_e4m3", "--device", "cpu"
    status, text = cli("bench", *flags)
    assert (status, "wrong result" in text) == (1, True)
    with pytest.warns(gemmcore.GemmWarning, match=r"acme\.gemm is left out.*wrong result"):
        assert cli("tune", *flags, "--out", tmp_path / "tuning.json")[0] == 0
    assert "acme" not in (tmp_path / "tuning.json").read_text()


def test_a_kernel_that_only_refuses_is_no_success(cli, add_kernels, monkeypatch):
    def one_case(kernel, *_, **__):
        outcome = Outcome("only", "refused" if kernel.name == "acme.gemm" else "passed")
        return [SimpleNamespace(name="only", run=lambda: outcome)]

    add_kernels(wrong_kernel())
    monkeypatch.setattr("gemmcore.cli.conformance.conformance_cases", one_case)
    status, text = cli("test", "--device", "cpu")
    assert "torch.matmul on cpu (cpu): 1 passed, 0 failed, 0 refused" in text
    assert (status, "0 passed, 0 failed, 1 refused" in text, "acme.gemm passed no case" in text) == (
        1,
        True,
        True,
    )
    assert cli("test", "--device", "cpu", "--case", "only")[0] == 0
    assert cli("test", "--device", "cpu", "--case", "only", "--kernel", "acme.*")[0] == 1


def test_the_test_command(cli, add_kernels):
    add_kernels(wrong_kernel())
    status, text = cli("test", "--device", "cpu", "--case", "values")
    assert status == 1
    assert re.search(r"torch\.matmul on cpu \(cpu\): [1-9]\d* passed, 0 failed, 0 refused", text)
    assert "cuda.decode: not tested" in text
    assert "FAILED values: cancelling halves" in text
    assert cli("test", "--device", "cpu", "--kernel", "torch.*", "--case", "values")[0] == 0
    assert cli("test", "--device", "cpu", "--kernel", "cuda.*")[0] == 1


def test_the_committed_pages_are_current(cli):
    assert cli("docs", "--check", "--out", ROOT / "docs/kernels", "--kernel", "*")[0] == 0


def test_docs_follow_the_registered_kernels(cli, add_kernels, tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    assert cli("docs", "--out", tmp_path)[0] == 0
    options = {"summary": "<script>\n# a | [b](c)", "verified": (Verified("acme|1", "hardware", "*x*"),)}
    plugin = add_kernels(cpu_kernel(archs=("acme|1",), options=options))
    assert cli("docs", "--out", tmp_path, "--check")[0] == 1
    assert not (tmp_path / "acme.gemm.md").exists()
    assert cli("docs", "--out", tmp_path)[0] == cli("docs", "--out", tmp_path, "--check")[0] == 0
    page = (tmp_path / "acme.gemm.md").read_text()
    assert r"&lt;script&gt; \# a \| \[b\](c)" in page
    assert r"| acme\|1 | run on hardware | \*x\* |" in page
    assert (
        r"| acme\|1 | [`torch.matmul`](torch.matmul.md) | [`acme.gemm`]"
        in (tmp_path / "README.md").read_text()
    )
    gemmcore.unregister(plugin)
    cli("docs", "--out", tmp_path)
    assert not (tmp_path / "acme.gemm.md").exists()
    assert (tmp_path / "notes.md").read_text() == "mine"


def test_docs_overwrite_no_page_of_the_users(cli, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert cli("docs", "--out", tmp_path)[0] == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def pages_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_docs_for_one_kernel_keep_the_others_pages_and_the_index(cli, add_kernels, tmp_path):
    plugin = add_kernels(cpu_kernel())
    cli("docs", "--out", tmp_path)
    before = pages_in(tmp_path)
    for _ in ("with the plugin", "on a machine that lacks it"):
        (tmp_path / "torch.matmul.md").write_text(before["torch.matmul.md"] + "old")
        assert cli("docs", "--out", tmp_path, "--kernel", "torch.matmul")[0] == 0
        assert pages_in(tmp_path) == before
        assert cli("docs", "--out", tmp_path, "--kernel", "torch.matmul", "--check")[0] == 0
        gemmcore.unregister(plugin)


def test_docs_for_a_plugins_own_folder_name_only_its_kernels(cli, add_kernels, tmp_path):
    plugin = add_kernels(cpu_kernel("acme.old"))
    cli("docs", "--out", tmp_path, "--kernel", "acme.*")
    gemmcore.unregister(plugin)
    add_kernels(cpu_kernel("acme.new"))
    assert cli("docs", "--out", tmp_path, "--kernel", "acme.*")[0] == 0
    pages = pages_in(tmp_path)
    assert pages.keys() == {*SHARED, "acme.new.md"}
    assert set(re.findall(r"`(\w+\.\w+)`]", pages["README.md"])) == {"acme.new"}


def test_demo(cli, device):
    status, text = cli("demo", "--device", device, "--tokens", 2)
    assert status == 0
    assert text.count("torch.matmul" if device.type == "cpu" else "cuda.") == 4


def test_demo_reads_one_layer_of_a_file(cli, tmp_path):
    tensors = {
        f"layers.{layer}.up.weight": integers(8 + layer, 16, dtype=torch.float16) for layer in (0, 1, 10)
    }
    save_file(tensors | {"embed.weight": integers(99, 16)}, tmp_path / "model.safetensors")
    status, text = cli("demo", "--model", tmp_path, "--layer", 1, "--tokens", 3)
    assert (status, "3×9×16" in text, text.count("×16")) == (0, True, 1)
    assert "no matrix in layer 2" in cli("demo", "--model", tmp_path, "--layer", 2)[1]


def test_bench_makes_a_page_and_a_plot_from_saved_reports(cli, tmp_path):
    saved, page, picture = (tmp_path / name for name in ("saved.json", "figures.md", "figures.svg"))
    assert (
        cli("bench", "--shape", "2x64x64", "--device", "cpu", "--kernel", "torch.*", "--json", saved)[0] == 0
    )
    report = json.loads(saved.read_text("utf-8"))
    report |= {"device": "<b>$x|", "suites": {"sweep": report["suites"]["own shapes"]}}
    saved.write_text(json.dumps(report), "utf-16")
    assert cli("bench", "--load", saved, "--markdown", page, "--plot", picture)[0] == 0
    text = page.read_text("utf-8")
    assert r"on &lt;b&gt;\$x\|" in text and "| 2×64×64 | bf16 | torch.matmul |" in text and "losses" in text
    assert "(<figures.svg>)" in text and "&lt;b&gt;$x|" in picture.read_text("utf-8")

    page.write_text("my own notes")
    for arguments, message in (
        (("--load", saved, "--markdown", page), "was not written by"),
        (("--load", page), "not valid JSON"),
        (("--load", saved, "--plot", page), "must end in"),
        (("--load", saved, "--suite", "decode"), "measures nothing"),
    ):
        status, printed = cli("bench", *arguments)
        assert status == 2 and message in printed
    assert page.read_text() == "my own notes"
