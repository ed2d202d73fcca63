"""Tensor and expert parallelism, on two ranks on gloo."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import rank_checks
from helpers import ROOT


@pytest.fixture(scope="module")
def outcomes(request, python, tmp_path_factory):
    """One pair of processes runs all the chosen cases, as vLLM is slow to import."""
    folder = tmp_path_factory.mktemp("parallel")
    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]

    def rank(index):
        python(rank_checks.__file__, folder, index, *cases, path=[ROOT / "tests"])
        return json.loads((folder / f"{index}.json").read_text())

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, range(2)))


@pytest.mark.parametrize("case", rank_checks.CASES)
def test_two_ranks(case, outcomes):
    assert all(each[case] == "right" for each in outcomes), "\n".join(each[case] for each in outcomes)
