"""Holds this commit to every release that record.py has pinned: the surface may only grow, and files open."""

import inspect
import io
import json
import pickle
import platform
import typing
import zipfile
from pathlib import Path

import pytest
import samples
import surface
import torch
from record import allow_list, resolved

import gemmcore

RELEASES = [each.parent for each in sorted(Path(__file__).parent.glob("*/manifest.json"))]
SIZES = ("-m", 4, "-n", 256, "-k", 256)
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def manifest(release):
    return json.loads((release / "manifest.json").read_text("utf-8"))


def each_file(*patterns):
    found = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in zipfile.ZipFile(release / "stored.zip").namelist()
        if any(map(Path(name).match, patterns))
    ]
    assert found, patterns
    return pytest.mark.parametrize(("release", "name"), found)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for release in RELEASES:
        zipfile.ZipFile(release / "stored.zip").extractall(folder / release.name)
    return folder


@pytest.fixture
def file(unpacked, release, name):
    return unpacked / release.name / name


@pytest.fixture
def expected(file):
    return torch.load(file.with_name("expected"), weights_only=True)[file.name]


def assert_holds(found, expected, where="the value"):
    """A dict may have gained keys. Tensors are equal, but a product may have its sum in another order."""
    if isinstance(expected, dict):
        for key, each in expected.items():
            assert key in found, f"{where} has lost {key}"
            assert_holds(found[key], each, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{where}/{index}")
    elif isinstance(expected, torch.Tensor):
        ulp = 2 * torch.finfo(expected.dtype).eps if "/product" in where else 0
        torch.testing.assert_close(found, expected, rtol=ulp, atol=0, msg=lambda text: f"{where}: {text}")
    else:
        assert found == expected, where


@each_release
def test_the_surface_has_only_grown(release):
    before, now = set((release / "surface.txt").read_text("utf-8").splitlines()), surface.facts()
    assert sorted(fact for fact in before - now if " requires " not in fact) == []
    demands = (fact for fact in now - before if " requires " in fact)
    assert sorted(fact for fact in demands if fact.partition(" requires ")[0] in before) == []


@each_release
def test_the_presets_are_the_same_hardware(release, cli):
    presets = manifest(release)["presets"]
    assert_holds({name: gemmcore.Target.preset(name).model_dump() for name in presets}, presets)
    for name in presets:
        status, printed = cli("explain", *SIZES, "--target", name)
        assert status == 0 and name in printed, printed


@pytest.mark.parametrize(
    ("format", "scale"), [("fp16", None), ("bf16", None), ("fp32", None), *samples.SCHEMES.values()]
)
def test_the_flags_take_the_same_formats_and_scales(format, scale, cli):
    scaled = ["--scale", scale] if scale not in (None, "group") else []
    status, printed = cli("explain", *SIZES, "--format", format, *scaled)
    assert status == 0 and format in printed, printed


@each_release
def test_the_operators_take_the_same_calls(release):
    for name, schema in manifest(release)["operators"].items():
        assert surface.operators()[name].is_backward_compatible_with(torch._C.parse_schema(schema)), name


@each_release
def test_every_pickled_path_resolves_in_a_new_process(release, python):
    script = """
import json, pickle, sys
find = lambda path: pickle.loads("c{0}\\n{2}\\n.".format(*path.rpartition(".")).encode())
print([old for new, old in reversed(json.loads(sys.argv[1]).items()) if find(old) is not find(new)])
"""
    assert python("-c", script, json.dumps(manifest(release)["pickled as"])).stdout.strip() == "[]"


@each_file("problem-*.json")
def test_a_problem_opens_whole(file):
    text = file.read_text("utf-8")
    problem = gemmcore.Problem.model_validate_json(text)
    assert_holds(problem.model_dump(mode="json"), json.loads(text))
    assert problem == samples.problems()[file.stem.removeprefix("problem-")]


@each_file("tuning.json")
def test_a_tuning_file_applies(file, tmp_path):
    tuning = json.loads(file.read_text("utf-8")) | {"device": f"cpu ({platform.machine()})"}
    (here := tmp_path / file.name).write_text(json.dumps(tuning), "utf-8")
    spec = gemmcore.GemmSpec(samples.X, samples.WEIGHT)
    with samples.slow_kernel():
        assert gemmcore.explain(spec).kernel == "acme.slow"
        try:
            gemmcore.load_tuning(here)
            assert gemmcore.explain(spec).kernel == "torch.matmul"
        finally:
            gemmcore.load_tuning(None)


@each_file("bench.json")
def test_a_bench_report_is_published(file, cli, tmp_path):
    status, printed = cli("bench", "--load", file, "--markdown", tmp_path / "page.md")
    assert status == 0, printed
    page = (tmp_path / "page.md").read_text("utf-8")
    assert json.loads(file.read_text("utf-8"))["device"] in page and "torch.matmul" in page


@each_file("*.safetensors")
def test_saved_weights_load(file, expected):
    assert_holds({name: samples.seen(gemmcore.load_weight(file, name)) for name in expected}, expected)


@each_file("*.state")
def test_a_state_dict_loads(file, expected):
    model = samples.model(file.stem, filled=False)
    model.load_state_dict(torch.load(file, weights_only=True))
    assert_holds(samples.seen(model), expected)


@each_file("*.pkl", "*.pt")
def test_a_pickle_opens_and_is_stored_again_under_public_paths(file, expected, tmp_path):
    value = torch.load(file, weights_only=False) if file.suffix == ".pt" else pickle.loads(file.read_bytes())
    assert_holds(samples.seen(value), expected)
    torch.save(value, again := tmp_path / "again.pt")
    modules = {
        path.rpartition(".")[0] for path in torch.serialization.get_unsafe_globals_in_checkpoint(again)
    }
    ours = {module for module in modules if module.startswith("gemmcore")}
    ours -= {"gemmcore._functions.expression", "gemmcore._problem.problem"}
    assert ours <= {module.__name__ for module in surface.public_modules()}
    assert_holds(samples.seen(torch.load(again, weights_only=False)), expected)


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in manifest(release)["loads with weights_only"]],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_users_allow_list_opens_old_files_and_new(file, expected):
    with torch.serialization.safe_globals(allow_list(file)):
        value = torch.load(file, weights_only=True)
        torch.save(value, again := io.BytesIO())
        assert_holds(samples.seen(value), expected)
        assert_holds(samples.seen(torch.load(io.BytesIO(again.getvalue()), weights_only=True)), expected)


@each_file("quantized-mxfp4.pt", "prepared-dense.pt")
def test_nothing_is_allowed_that_the_user_did_not_allow(file):
    with torch.serialization.safe_globals([gemmcore.Problem]), pytest.raises(pickle.UnpicklingError):
        torch.load(file, weights_only=True)


@each_file("*.pt2")
def test_an_exported_program_computes_the_same(release, file, expected):
    """torch promises to read its older archives only, so an older torch may refuse one: that is a skip."""
    try:
        program = torch.export.load(file)
    except Exception as error:
        if torch.__version__ < (writer := manifest(release)["torch"].partition("+")[0]):
            pytest.skip(f"torch {torch.__version__} cannot read this archive of torch {writer}: {error}")
        raise
    assert "gemmcore" in str(program.graph)
    with torch.no_grad():
        assert_holds({"product": program.module()(samples.X)}, expected)


def test_public_classes_have_public_paths_and_keep_their_type_hints():
    modules = surface.public_modules()
    for value in (getattr(module, name) for module in modules for name in module.__all__):
        if (
            inspect.isclass(value)
            and value.__module__.startswith("gemmcore.")
            and "backends" not in value.__module__
        ):
            assert value.__module__ in [module.__name__ for module in modules], value
            assert resolved(f"{value.__module__}.{value.__name__}") is value
    assert typing.get_type_hints(gemmcore.Kernel)["support"] is gemmcore.Support
