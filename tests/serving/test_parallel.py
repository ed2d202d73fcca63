"""Tensor and expert parallelism, on two ranks on gloo."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import rank_checks
from helpers import ROOT


@pytest.fixture(scope="module")
def outcome(request, python, tmp_path_factory):
    """The folder and the errors of one pair of processes for all the cases, as vLLM is slow to import."""
    folder = tmp_path_factory.mktemp("parallel")
    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]

    def rank(index):
        done = python(rank_checks.__file__, folder, index, *cases, path=[ROOT / "tests"], check=False)
        return f"rank {index}: {done.stderr[-3000:]}"

    with ThreadPoolExecutor(2) as pool:
        return folder, "\n".join(pool.map(rank, range(2)))


@pytest.mark.parametrize("case", rank_checks.CASES)
def test_two_ranks(case, outcome):
    folder, errors = outcome
    assert (folder / f"{case}-0").exists(), "an earlier case failed"
    assert all((folder / f"{case}-{rank}/passed").exists() for rank in range(2)), errors
