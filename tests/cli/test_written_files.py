"""Every file that gemmcore writes: nothing of the user's is lost, and a failure is an exit status."""

import contextlib
import errno
import json
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import gemmcore
from gemmcore import Problem, SpecError
from gemmcore._base.files import write_texts
from gemmcore._selection import tuning
from gemmcore.bench import candidates

pytestmark = pytest.mark.usefixtures("quick_timing")

SMALL = ("--shape", "2x64x64", "--device", "cpu")
# For each file, the command that writes it, given its path.
WRITERS = {
    "report.json": lambda path: ("bench", *SMALL, "--json", path),
    "figures.md": lambda path: ("bench", *SMALL, "--markdown", path),
    "figures.svg": lambda path: ("bench", *SMALL, "--plot", path),
    "tuning.json": lambda path: ("tune", *SMALL, "--out", path),
    "README.md": lambda path: ("docs", "--kernel", "torch.matmul", "--out", path.parent),
}


@contextlib.contextmanager
def full_disk():
    """No file can grow past a few bytes."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


def outdate(path):
    path.write_bytes(path.read_bytes() + b"\n\n")
    return path.read_bytes()


@pytest.mark.parametrize("name", [*WRITERS, "figures.png"])
def test_a_file_of_the_users_is_not_replaced(cli, tmp_path, name):
    shutil.copy(ROOT / "tests/data/llama-3-8b.json", path := tmp_path / name)
    before = contents(tmp_path)
    status, text = cli(*WRITERS.get(name, WRITERS["figures.svg"])(path))
    assert (status, name in text, contents(tmp_path)) == (2, True, before)


@pytest.mark.parametrize("flag", ["--json", "--markdown"])
def test_an_output_that_is_the_input_through_a_link(cli, tmp_path, flag):
    (problem := tmp_path / "problem.json").write_text(text := Problem(m=2, n=64, k=64).model_dump_json())
    (tmp_path / "link").symlink_to(problem)
    assert cli("bench", "--problem", problem, "--device", "cpu", flag, tmp_path / "link")[0] == 2
    assert problem.read_text() == text


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_fails_and_leaves_the_old_file(cli, tmp_path, name):
    command = WRITERS[name](path := tmp_path / name)
    assert cli(*command)[0] == 0
    outdate(path)
    before = contents(tmp_path)
    with full_disk():
        status, text = cli(*command)
    assert (status, "cannot write" in text, name in text, contents(tmp_path)) == (1, True, True, before)


@pytest.mark.parametrize("name", WRITERS)
def test_a_link_stays_a_link_and_the_file_keeps_its_mode(cli, tmp_path, name):
    (link := tmp_path / name).symlink_to(real := tmp_path / "real")
    assert cli(*WRITERS[name](link))[0] == 0
    real.chmod(0o640)
    old = outdate(real)
    assert cli(*WRITERS[name](link))[0] == 0
    assert (link.is_symlink(), real.stat().st_mode & 0o777, real.read_bytes() != old) == (True, 0o640, True)


@pytest.mark.parametrize("suffix", [".png", ".pdf"])
def test_a_picture_of_ours_can_be_drawn_again(cli, tmp_path, suffix):
    command = WRITERS["figures.svg"](path := tmp_path / f"figures{suffix}")
    assert cli(*command)[0] == cli(*command)[0] == 0
    assert suffix[1:].upper().encode() in path.read_bytes()[:4]


def test_saved_weights_go_through_a_link_and_survive_a_full_disk(tmp_path):
    (link := tmp_path / "link.safetensors").symlink_to(real := tmp_path / "real.safetensors")
    (usual := tmp_path / "usual").touch()
    gemmcore.save_weights(link, {"w": torch.zeros(8, 8)})
    assert real.stat().st_mode == usual.stat().st_mode
    real.chmod(0o640)
    gemmcore.save_weights(link, {"w": torch.ones(8, 8)})
    before = contents(tmp_path)
    with full_disk(), pytest.raises(SpecError, match="cannot write"):
        gemmcore.save_weights(link, {"w": torch.zeros(8, 8)})
    assert (link.is_symlink(), real.stat().st_mode & 0o777, contents(tmp_path)) == (True, 0o640, before)
    assert gemmcore.load_weight(real, "w").all()


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_texts({pipe: "text"})
    assert (os.read(reader, 99), pipe.is_fifo()) == (b"text", True)
    os.close(reader)


def test_a_file_that_is_a_mount_point_is_written_in_place(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "busy")

    (path := tmp_path / "lent").write_text("the longer, old text")
    monkeypatch.setattr(Path, "replace", busy)
    write_texts({path: "new"})
    assert contents(tmp_path) == {"lent": b"new"}


def test_a_tune_that_ends_during_another_keeps_its_entries_and_the_users_notes(cli, tmp_path, monkeypatch):
    path, timed = tmp_path / "tuning.json", candidates.device_times

    def meanwhile(*arguments):
        monkeypatch.setattr(candidates, "device_times", timed)
        assert cli("tune", "--shape", "4x64x64", "--device", "cpu", "--out", path)[0] == 0
        fields = json.loads(path.read_text())
        fields["note"] = fields["entries"][0]["note"] = "mine"
        path.write_text(json.dumps(fields))
        return timed(*arguments)

    monkeypatch.setattr(candidates, "device_times", meanwhile)
    assert cli("tune", *SMALL, "--out", path)[0] == 0
    fields = json.loads(path.read_text())
    assert [(each["problem"]["m"], each.get("note")) for each in fields["entries"]] == [
        (4, "mine"),
        (2, None),
    ]
    assert fields["note"] == "mine"


def test_tunes_that_end_at_once_take_turns(tmp_path, monkeypatch):
    both_have_read = threading.Barrier(2)

    def write_late(texts):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_have_read.wait(0.5)  # which the lock must prevent
        write_texts(texts)

    def add(m):
        entry = tuning.Entry(problem=Problem(m=m, n=8, k=8), kernel="torch.matmul", times_us={})
        tuning.extend_tuning(tmp_path / "tuning.json", like.replace(entries=(entry,)))

    like = tuning.read_tuning(ROOT / "tests/data/tuning-v1.json")
    monkeypatch.setattr(tuning, "write_texts", write_late)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, (1, 2)))
    assert {each.problem.m for each in tuning.read_tuning(tmp_path / "tuning.json").entries} == {1, 2}
