"""Pins a release: records its public surface, and stores one of each thing that its users can store.

    python tests/release/record.py CHECKOUT

CHECKOUT holds the release. The files go to a new folder beside this script, named for its version.
"""

import contextlib
import importlib
import json
import pickle
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import torch


def record_surface(folder):
    import surface

    import gemmcore

    (folder / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(surface.facts())), "utf-8")
    try:
        gemmcore.Target.preset("")
    except gemmcore.SpecError as error:
        presets = re.findall(r"\w+", str(error).partition("presets are")[2])
    modules = surface.public_modules()
    named = {
        f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__
    }
    return {
        "torch": str(torch.__version__),
        "presets": {name: gemmcore.Target.preset(name).model_dump() for name in presets},
        "operators": {name: str(schema) for name, schema in surface.operators().items()},
        "pickled as": {
            path: f"{each.__module__}.{each.__name__}"
            for path, each in named.items()
            if getattr(each, "__module__", "").startswith("gemmcore")
        },
    }


def record_files(folder):
    import samples
    from safetensors.torch import save_file

    import gemmcore
    from gemmcore.cli import app

    expected = {}
    for name, problem in samples.problems().items():
        (folder / f"problem-{name}.json").write_text(problem.model_dump_json() + "\n", "utf-8")
    for name, value in samples.pickled().items():
        with contextlib.suppress(AttributeError):  # torch cannot unpickle FP8 but through `torch.load`
            pickle.loads(data := pickle.dumps(value))
            (folder / f"{name}.pkl").write_bytes(data)
        torch.save(value, folder / f"{name}.pt")
        expected[f"{name}.pkl"] = expected[f"{name}.pt"] = samples.seen(value)
    for name in samples.CONVERSIONS:
        model = samples.model(name)
        torch.save(model.state_dict(), folder / f"{name}.state")
        expected[f"{name}.state"] = samples.seen(model)
    save_file(samples.model("mxfp4").state_dict(), folder / "state.safetensors")
    expected["state.safetensors"] = {"0": samples.seen(samples.quantized()["mxfp4"])}
    weights = samples.quantized() | samples.repacked() | {"dense": samples.WEIGHT}
    gemmcore.save_weights(path := folder / "weights.safetensors", weights)
    expected[path.name] = {name: samples.seen(gemmcore.load_weight(path, name)) for name in weights}
    for name, module in samples.exportable().items():
        with torch.no_grad():
            program = torch.export.export(module, (samples.X,))
            expected[f"{name}.pt2"] = {"product": module(samples.X)}
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which names this machine's folders
        torch.export.save(program, folder / f"{name}.pt2")
    shape = ["--shape", f"{samples.M}x{samples.N}x{samples.K}", "--device", "cpu"]
    with samples.slow_kernel():
        app(["tune", *shape, "--out", str(folder / "tuning.json")], standalone_mode=False)
    app(["bench", *shape, "--json", str(folder / "bench.json")], standalone_mode=False)
    torch.save(samples.compact(expected), folder / "expected")
    return {"loads with weights_only": [each.name for each in sorted(folder.glob("*.pt")) if loads(each)]}


def resolved(path):
    """The class or function that a pickle means by a dotted path."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def allow_list(file):
    """What a user would give to `add_safe_globals` for this file."""
    return [resolved(path) for path in torch.serialization.get_unsafe_globals_in_checkpoint(file)]


def loads(file):
    try:
        with torch.serialization.safe_globals(allow_list(file)):
            torch.load(file, weights_only=True)
    except (pickle.UnpicklingError, ImportError):
        return False
    return True


def main(checkout):
    sys.path.insert(0, str(checkout))
    import gemmcore

    if not Path(gemmcore.__file__).is_relative_to(checkout):
        sys.exit(f"{checkout} has no gemmcore")
    folder = Path(__file__).parent / gemmcore.__version__
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is recorded only once")
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch)
        manifest = record_files(files)
        folder.mkdir()
        with zipfile.ZipFile(folder / "stored.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(files.iterdir()):
                archive.write(file, file.name)
    manifest = record_surface(folder) | manifest
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else sys.exit(__doc__)
