"""`gemmcore report`, on problems small enough for a CPU."""

import json

import pytest
from helpers import cpu_kernel

import gemmcore
from gemmcore._problem.problem import plain_problem
from gemmcore.bench import recipes
from gemmcore.cli.machine_report import TIMED_SUITES

CASE = "values: cancelling halves"


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path, quick_timing):
    suites = {name: [plain_problem(2, 32, 64)] for name in TIMED_SUITES}
    monkeypatch.setattr("gemmcore.cli.machine_report.SUITES", suites)
    monkeypatch.setattr("gemmcore.cli.machine_report.LLAMA_3_8B", [(32, 128)])
    monkeypatch.setattr(recipes, "TOKENS", (1,))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(cli, tmp_path):
    def run(*arguments):
        status, text = cli("report", "--device", "cpu", "--case", CASE, *arguments)
        return status, text, json.loads((tmp_path / "gemmcore-report.json").read_text())

    return run


def test_one_file_has_the_software_the_suites_results_and_the_timings(report, cli):
    status, text, found = report()
    assert (status, found["errors"], found["unfinished"]) == (0, {}, None) and "Wrote gemmcore-report" in text
    assert found["software"]["gemmcore"] == gemmcore.__version__ and "ziglang" in found["software"]
    assert found["conformance"] == {"torch.matmul": {"counts": {"passed": 1}, "failures": {}}}
    assert tuple(found["suites"]) == TIMED_SUITES
    assert [each["recipe"] for each in found["recipes"]] == list(recipes.RECIPES)
    status, text = cli("bench", "--load", "gemmcore-report.json")
    assert status == 0 and "2×32×64" in text


def test_a_wrong_kernel_is_noted_and_not_timed_and_the_rest_goes_on(report, add_kernels):
    add_kernels(cpu_kernel(launch=lambda spec, out: out.zero_()))
    status, _, found = report()
    assert (status, found["suites"], found["unfinished"]) == (1, {}, None)
    assert "wrong" in found["errors"][f"timing {plain_problem(2, 32, 64)}"]
    assert list(found["conformance"]["acme.gemm"]["failures"]) == [CASE]
    assert found["conformance"]["torch.matmul"]["counts"] == {"passed": 1}


def test_a_failed_first_use_check_is_noted(report, add_kernels):
    add_kernels(cpu_kernel(launch=lambda spec, out: out.zero_(), options={"verified": ()}))
    _, _, found = report("--kernel", "torch.*")
    assert any("acme.gemm" in each and "first-use check" in each for each in found["warnings"])


def test_after_a_crash_the_file_says_what_was_running(report, add_kernels):
    def crash(spec, out):
        raise SystemExit(134)

    add_kernels(cpu_kernel(launch=crash, priority=-1000))
    status, _, found = report("--no-timings")
    assert (status, found["unfinished"]) == (134, f"testing acme.gemm, {CASE}")
    assert list(found["conformance"]) == ["torch.matmul"]


def test_a_kernel_that_cannot_run_or_no_result_at_all_is_a_failure(report, add_kernels):
    def missing():
        raise gemmcore.BackendUnavailableError("no compiler")

    add_kernels(cpu_kernel(options={"check_available": missing}))
    status, _, found = report("--no-timings")
    assert status == 1 and "no compiler" in found["errors"]["testing acme.gemm"]
    status, text, _ = report("--no-timings", "--kernel", "cuda.*")
    assert status == 1 and "nothing was tested" in text


def test_a_simulated_gpu_is_tested_and_never_timed(report):
    status, _, found = report("--simulate", "mi300x", "--kernel", "torch.matmul")
    assert (status, found["target"]["arch"], found["target"]["simulated"]) == (0, "gfx942", True)
    assert found["conformance"] and not (found["suites"] or found["recipes"])


def test_only_its_own_file_is_replaced(cli, tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    status, text = cli("report", "notes.json")
    assert (status, (tmp_path / "notes.json").read_text()) == (2, "{}") and "move it" in text
    assert cli("report", "missing/report.json")[0] == 2
