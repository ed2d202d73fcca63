"""Makes .venv, with what an extra of pyproject.toml needs. What is already installed is used, not replaced.

python3 scripts/bootstrap.py [extra ...]
"""

import importlib.metadata
import importlib.util
import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("gemmcore needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")

import tomllib

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]

# Installed only where there is no torch at all.
TESTED_TORCH = "torch==2.13.0"


def create(folder: Path = VENV) -> None:
    """A virtual environment that also sees this interpreter's packages, even if those are in another one."""
    venv.create(folder, with_pip=importlib.util.find_spec("pip") is None, symlinks=True)
    inherited = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    lines = [str(ROOT), *(f"import site; site.addsitedir({path!r})" for path in inherited)]
    (next(folder.glob("lib/python*/site-packages")) / "inherited.pth").write_text(
        "\n".join(lines) + "\n", "utf-8"
    )


def requirements(extra: str) -> list[str]:
    found: list[str] = []
    for requirement in PROJECT["optional-dependencies"][extra]:
        own = requirement.startswith("gemmcore[")
        found += requirements(requirement.removeprefix("gemmcore[").rstrip("]")) if own else [requirement]
    return found


def compilers(testing: bool) -> list[str]:
    """Those that match torch. With no NVIDIA GPU only the tests want CuPy, to compile the kernels."""
    probe = (
        "import torch as t, json; print(json.dumps([t.version.cuda, t.version.hip, t.cuda.is_available()]))"
    )
    cuda, hip, usable = json.loads(subprocess.check_output([PYTHON, "-W", "ignore", "-c", probe]))
    if hip and not testing:
        return requirements("rocm")
    extra = f"cuda{(cuda or '13').partition('.')[0]}"
    if not (testing or (cuda and usable)) or extra not in PROJECT["optional-dependencies"]:
        return []
    # Two variants of CuPy break each other, and a CUDA build of torch has brought its own NVRTC.
    has_cupy = "cupy" in importlib.metadata.packages_distributions()
    return [name for name in requirements(extra) if not (has_cupy if name.startswith("cupy") else cuda)]


def install(*packages: str, into: Path = VENV) -> None:
    environment = os.environ | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    pip: list[str | Path] = [into / "bin" / "python", "-m", "pip", "install", "--quiet"]
    if packages and subprocess.call([*pip, *packages], env=environment):
        sys.exit(f"could not install {' '.join(packages)}")


def main(extras: list[str]) -> None:
    wanted = [*PROJECT["dependencies"], *(name for extra in extras for name in requirements(extra))]
    stamp = VENV / f"installed-{'-'.join(extras)}"
    state = json.dumps([str(ROOT), sys.prefix, wanted])
    if stamp.exists() and stamp.read_text("utf-8") == state:
        return
    print(f"Setting up {VENV}", flush=True)
    if not PYTHON.exists():
        create()
    if subprocess.call([PYTHON, "-c", "import importlib.util as u; exit(not u.find_spec('torch'))"]):
        install(TESTED_TORCH)
    install(*wanted)
    install(*compilers("test" in extras))
    stamp.write_text(state, "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
