"""`gemmcore bench --suite recipes`, on a shape small enough for a CPU."""

import json

import pytest

from gemmcore.bench import recipes, timing


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(recipes, "SHAPES", ((32, 128),))
    monkeypatch.setattr(timing, "MAX_COPIES", 2)


def test_every_recipe_is_timed_at_every_m_and_the_report_loads_again(cli, tmp_path):
    report, page = tmp_path / "recipes.json", tmp_path / "recipes.md"
    assert cli("bench", "--suite", "recipes", "--device", "cpu", "--json", report)[0] == 0
    cells = json.loads(report.read_text())["recipes"]
    assert len({(each["recipe"], each["m"]) for each in cells}) == len(recipes.RECIPES) * len(recipes.TOKENS)
    assert cli("bench", "--load", report, "--markdown", page)[0] == 0
    assert all(f"| {name} " in page.read_text() for name in recipes.RECIPES)


def test_a_wrong_layer_is_not_timed(cli, monkeypatch):
    right = recipes.Linear.forward
    monkeypatch.setattr(recipes.Linear, "forward", lambda layer, x: 1.1 * right(layer, x))
    status, text = cli("bench", "--suite", "recipes", "--device", "cpu")
    assert status == 1 and "wrong" in text


def test_it_times_only_the_default_dispatch(cli):
    assert cli("bench", "--suite", "recipes", "--kernel", "torch.matmul")[0] == 2
