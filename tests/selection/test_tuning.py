"""`gemmcore tune`, and the files that it writes."""

import json
import warnings

import pytest
from helpers import ROOT, cpu_kernel, multiply

import gemmcore
from gemmcore import GemmWarning, Operand, Problem
from gemmcore._selection import tuning as _tuning
from gemmcore.bench import candidates

pytestmark = pytest.mark.usefixtures("quick_timing")

LAYER = Problem(m=8, n=64, k=128)


@pytest.fixture(autouse=True)
def no_tuning_afterwards(monkeypatch):
    monkeypatch.setattr(_tuning, "_chosen", None)


@pytest.fixture
def tuned(cli, add_kernels, tmp_path, monkeypatch):
    """A file from a machine whose clock says that torch.matmul beats a plugin at M = 8."""
    add_kernels(cpu_kernel(bias=True))
    monkeypatch.setattr(candidates, "HOPELESS", 1e9)
    monkeypatch.setattr(candidates, "device_times", lambda calls, *_: {"acme.gemm": 9.0, "torch.matmul": 5.0})
    path = tmp_path / "tuning.json"
    assert cli("tune", "--shape", "8x64x128", "--device", "cpu", "--out", path)[0] == 0
    return path


def kernel_for(problem):
    return gemmcore.explain(problem, "cpu").kernel


def test_a_file_chooses_for_its_layer_near_its_m(tuned):
    assert kernel_for(LAYER) == "acme.gemm"
    gemmcore.load_tuning(tuned)
    assert [m for m in range(1, 20) if kernel_for(LAYER.replace(m=m)) == "torch.matmul"] == [5, 6, 7, 8]
    assert kernel_for(LAYER.replace(bias=Operand(layout="vector"), prepared=True)) == "torch.matmul"
    assert kernel_for(LAYER.replace(n=65)) == "acme.gemm"
    gemmcore.load_tuning(None)
    assert kernel_for(LAYER) == "acme.gemm"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_users_save_it_through_the_setting(cli, tuned, monkeypatch, encoding):
    fields = json.loads(tuned.read_text())
    for part in (fields, fields["target"], fields["entries"][0], fields["entries"][0]["problem"]["b"]):
        part["note"] = "é"
    tuned.write_text(json.dumps(fields, indent=4, ensure_ascii=False), encoding, newline="\r\n")
    monkeypatch.setenv("GEMMCORE_TUNING", str(tuned))
    gemmcore.unregister(None)  # which forgets earlier choices
    assert kernel_for(LAYER) == "torch.matmul" and str(tuned) in cli("doctor")[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-40], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: text.replace('"version": 1', '"version": 2', 1), "version: Input should be 1"),
        (lambda text: text.replace("5.0", '"soon"'), "times_us"),
        (lambda text: text.replace('"device": "', '"device": "Another '), "is for Another"),
        (
            lambda text: text.replace('"multiprocessors": 1', '"multiprocessors": 2'),
            "which this machine lacks",
        ),
        (None, "No such file"),
    ],
)
def test_a_file_that_does_not_suit_is_ignored_with_one_warning(tuned, damage, cause):
    tuned.write_text(damage(tuned.read_text())) if damage else tuned.unlink()
    with pytest.warns(GemmWarning, match=cause) as caught:
        gemmcore.load_tuning(tuned)
        assert {kernel_for(LAYER.replace(m=m)) for m in (7, 8)} == {"acme.gemm"}
    assert len(caught) == 1


def test_a_kernel_that_came_later_keeps_its_priority(tuned, add_kernels):
    gemmcore.load_tuning(tuned)
    add_kernels(cpu_kernel("acme.new", priority=101))
    assert kernel_for(LAYER) == "acme.new"


def test_tuning_again_loses_nothing(cli, tuned):
    again = "tune", "--shape", "8x64x128", "--shape", "2x64x128", "--device", "cpu", "--out", tuned
    assert cli("tune", "--shape", "8x32x128", *again[-4:])[0] == cli(*again)[0] == 0
    assert len(json.loads(tuned.read_text())["entries"]) == 3
    for text in (tuned.read_text().replace('"device": "', '"device": "Another '), "my notes"):
        tuned.write_text(text)
        assert (cli(*again)[0], tuned.read_text()) == (2, text)


def test_a_model_is_tuned_over_every_right_kernel(cli, add_kernels, tmp_path, device):
    add_kernels(cpu_kernel("acme.wrong", lambda spec, out: out.zero_()), cpu_kernel("acme.right", multiply))
    (tmp_path / "config.json").write_text(
        '{"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}'
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        flags = "--config", tmp_path, "--tokens", 2, "--tokens", 32, "--tp", 2, "--device", device
        status, text = cli("tune", *flags, "--out", tmp_path / "tuning.json")
    entries = _tuning.read_tuning(tmp_path / "tuning.json").entries
    assert (status, len(entries), "32×96×64" in text) == (0, 6, True)
    expected = {
        "torch.matmul",
        *(["acme.right"] if device.type == "cpu" else ["torch.cublaslt", "cuda.tiled"]),
    }
    assert all(expected <= entry.times_us.keys() and "acme.wrong" not in entry.times_us for entry in entries)
    assert any("acme.wrong is left out" in str(each.message) for each in caught) == (device.type == "cpu")


def test_the_first_versions_file_opens():
    tuning = _tuning.read_tuning(ROOT / "tests/data/tuning-v1.json")
    table, entry = _tuning.Table(tuning), tuning.entries[0]
    able = [gemmcore.kernels()[name] for name in entry.times_us]
    assert table.gemmcore_select(entry.problem, tuning.target, able) == entry.kernel
