"""Runs a page's Python in a process that has not imported gemmcore, so that the page's own imports count."""

import os
import sys
import warnings

import torch


def given_names():
    """All that a page may use without defining it."""
    torch.manual_seed(0)
    shapes = {"x": (4, 256), "weight": (64, 256), "bias": (64,), "residual": (4, 64)}
    layers = torch.nn.Linear(256, 128), torch.nn.SiLU(), torch.nn.Linear(128, 64)
    tensors = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    return tensors | {"model": torch.nn.Sequential(*layers).bfloat16()}


def run(path, sources, folder, search_path):
    assert "gemmcore" not in sys.modules
    os.chdir(folder)
    sys.path += search_path
    namespace = {"__name__": "__main__"} | given_names()
    with warnings.catch_warnings(record=True) as caught:
        for source in sources:
            exec(compile(source, path, "exec"), namespace)
    assert not [str(each.message) for each in caught if each.category.__name__ == "GemmWarning"]
