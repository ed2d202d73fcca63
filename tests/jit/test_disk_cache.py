import os
import signal
import time

import pytest

from gemmcore import GemmWarning
from gemmcore.jit import cache

CONTENTS = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"x"]
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.store("key", CONTENTS)
    assert (cache.load("key"), cache.load("other")) == (CONTENTS, None)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("key") is None
    cache.store("key", CONTENTS)
    assert cache.load("key") == CONTENTS


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_share_an_empty_cache_and_one_is_killed():
    def start(rounds):
        if pid := os.fork():
            return pid
        status = 1
        try:
            for _ in range(rounds):
                assert cache.load("key") in (None, CONTENTS)
                cache.store("key", CONTENTS)
                assert cache.load("key") == CONTENTS
            status = 0
        finally:
            os._exit(status)

    victim, others = start(10**6), [start(20) for _ in range(7)]
    time.sleep(0.05)
    os.kill(victim, signal.SIGKILL)
    assert [os.waitpid(pid, 0)[1] for pid in (victim, *others)] == [signal.SIGKILL] + [0] * 7
    assert cache.load("key") == CONTENTS


def test_an_unwritable_cache_warns_once(folder):
    folder.write_text("a file in the way")
    with pytest.warns(GemmWarning, match="GEMMCORE_CACHE_DIR") as caught:
        cache.store("one", CONTENTS)
        cache.store("two", CONTENTS)
    assert len(caught) == 1
