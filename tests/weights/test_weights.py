"""Users' weights: checkpoints in each producer's layout, our own files, and AITER's shuffled layout."""

import itertools
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import gemmcore
from gemmcore import SpecError, dequantize, from_aiter, load_weight, quantize, save_weights, to_aiter
from gemmcore.formats import assembled

WEIGHT = torch.randn(144, 320, generator=torch.Generator().manual_seed(0))
MX = quantize(WEIGHT, "mxfp4")
EXPERTS = quantize(WEIGHT.view(3, 48, 320), "mxfp4")
FP8 = {scale: quantize(WEIGHT.bfloat16(), "fp8_e4m3", scale=scale) for scale in ("tensor", "row", "block")}
INT8 = quantize(WEIGHT, "int8")


def assert_same(found, expected):
    assert (found.format, found.scaling) == (expected.format, expected.scaling)
    assert torch.equal(dequantize(found), dequantize(expected))


def saved(tmp_path, tensors, metadata=None):
    path = tmp_path / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, metadata)
    return path


@pytest.mark.parametrize(
    ("expected", "tensors"),
    [
        (MX, {".weight": MX.data, ".weight_scale": MX.scale}),
        (MX, {".weight_packed": MX.data, ".weight_scale": MX.scale}),
        (
            MX,
            {
                ".weight": MX.data.view(torch.float4_e2m1fn_x2),
                ".weight_scale": MX.scale.view(torch.float8_e8m0fnu),
            },
        ),
        (EXPERTS, {"_blocks": EXPERTS.data.view(3, 48, 10, 16), "_scales": EXPERTS.scale}),
        (
            FP8["tensor"],
            {
                ".weight": FP8["tensor"].data,
                ".weight_scale": FP8["tensor"].scale,
                ".input_scale": torch.ones(1),
            },
        ),
        (FP8["tensor"], {".weight": FP8["tensor"].data, ".weight_scale": FP8["tensor"].scale.view(1)}),
        (FP8["row"], {".weight": FP8["row"].data, ".weight_scale": FP8["row"].scale.bfloat16()}),
        (FP8["row"], {".weight": FP8["row"].data, ".weight_scale": FP8["row"].scale.flatten()}),
        (FP8["block"], {".weight": FP8["block"].data, ".weight_scale_inv": FP8["block"].scale}),
        (INT8, {".weight": INT8.data, ".weight_scale": INT8.scale}),
    ],
)
def test_each_producers_layout_loads_by_layer_or_tensor_name(tmp_path, expected, tensors, device):
    path = saved(
        tmp_path, {f"layers.0.up{suffix}": each for suffix, each in tensors.items()} | {"other": WEIGHT}
    )
    assert_same(load_weight(path, "layers.0.up"), expected)
    found = load_weight(tmp_path, f"layers.0.up{next(iter(tensors))}", device)
    assert found.device == device
    assert_same(found.to("cpu"), expected)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"upp.weight": WEIGHT}, "no weight 'up'.*upp.weight"),
        ({"up.weight": MX.data}, "needs one tensor of scales"),
        ({"up.weight": FP8["row"].data}, "needs one tensor of scales"),
        ({"up.weight": MX.data, "up.weight_scale": MX.scale[:, :5]}, r"up.weight_scale.*needs \[144, 10\]"),
        ({"up.weight": FP8["row"].data, "up.weight_scale_inv": torch.ones(3, 5)}, r"need \[2, 3\]"),
        ({"up.weight": WEIGHT, "up.weight_scale": torch.ones(1)}, "with a scale it must be"),
        (
            {"up.weight": INT8.data, "up.weight_scale": INT8.scale, "up.weight_zero_point": INT8.scale},
            "weight_zero_point",
        ),
    ],
)
def test_a_wrong_checkpoint_is_refused_by_name(tmp_path, tensors, message):
    with pytest.raises(SpecError, match=message):
        load_weight(saved(tmp_path, tensors), "up")


def test_a_missing_damaged_or_newer_file_is_refused(tmp_path):
    with pytest.raises(SpecError, match="there is no file"):
        load_weight(tmp_path / "model.safetensors", "up")
    for version, cause in (("2", "table of weights is damaged"), ("3", "version '3'.*update gemmcore")):
        path = saved(tmp_path, {"up": WEIGHT}, {"gemmcore_weights_version": version})
        with pytest.raises(SpecError, match=cause):
            load_weight(path, "up")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SpecError, match="not a whole safetensors file"):
        load_weight(path, "up")


def test_what_is_saved_is_plain_and_loads_again(tmp_path):
    weights = {"mx": MX, "experts": EXPERTS, "int8.weight": INT8} | FP8
    path = tmp_path / "weights.safetensors"
    save_weights(path, {name: gemmcore.prepare(each) for name, each in weights.items()} | {"dense": WEIGHT.T})
    for name, weight in weights.items():
        assert_same(load_weight(path, name), weight)
    assert torch.equal(load_weight(path, "dense"), WEIGHT.T) and torch.equal(
        load_file(path)["mx.weight"], MX.data
    )
    before = path.read_bytes()
    with pytest.raises(SpecError, match="two weights"):
        save_weights(path, {"mx": MX, "mx.weight": WEIGHT})
    assert path.read_bytes() == before


ENDINGS = ("", "_scale", "_scale_inv", "_zero_point", ".weight", ".weight_scale", ".weight_packed", "_blocks")


@pytest.mark.parametrize("kinds", itertools.product(("dense", "bare int8", "int8"), repeat=2), ids=str)
def test_any_two_names_load_back_or_are_refused_before_writing(tmp_path, kinds):
    def make(kind, value):
        dense = torch.full((2, 32), value, dtype=torch.int8 if kind == "bare int8" else torch.float32)
        return quantize(dense, "int8") if kind == "int8" else dense

    for index, endings in enumerate(itertools.permutations(ENDINGS, 2)):
        weights = {f"gate{ending}": make(*each) for ending, *each in zip(endings, kinds, (3, 5), strict=True)}
        try:
            save_weights(path := tmp_path / f"{index}.safetensors", weights)
        except SpecError:
            assert "int8" in kinds and any(".weight" in each for each in endings) and not path.exists()
            continue
        for name, weight in weights.items():
            found = load_weight(path, name)
            assert type(found) is type(weight) and all(
                map(torch.equal, tensors_of(found), tensors_of(weight))
            )


def tensors_of(weight):
    return getattr(weight, "tensors", [weight])


@pytest.mark.parametrize("name", ["__metadata__", "\ud800"])
def test_a_name_that_safetensors_cannot_hold_is_refused(tmp_path, name):
    with pytest.raises(SpecError, match="cannot hold the name"):
        save_weights(tmp_path / "weights.safetensors", {name: WEIGHT})
    assert not list(tmp_path.iterdir())


def test_one_name_in_two_files_of_a_folder_is_refused(tmp_path):
    save_weights(tmp_path / "1.safetensors", {"gate": MX})
    save_weights(tmp_path / "2.safetensors", {"gate": WEIGHT})
    with pytest.raises(SpecError, match="two files"):
        load_weight(tmp_path, "gate")


def test_a_scaling_that_the_shapes_do_not_tell_is_kept(tmp_path):
    weight = assembled(
        *quantize(WEIGHT[:1], "fp8_e4m3", scale="block").tensors, "fp8_e4m3", "block"
    )  # a shard
    save_weights(path := tmp_path / "weights.safetensors", {"up": weight})
    assert load_weight(path, "up").scaling == weight.scaling == "block"


def test_version_1_gives_back_tensors_whose_names_look_like_scales(tmp_path):
    path = saved(tmp_path, {"gate": WEIGHT, "gate_scale": WEIGHT[0]}, {"gemmcore_weights_version": "1"})
    assert torch.equal(load_weight(path, "gate"), WEIGHT)


def test_a_file_of_version_1_opens():
    path = Path(__file__).parent.parent / "data" / "weights_v1.safetensors"
    values = torch.tensor([0, 0.5, -1, 1.5, 2, -3, 4, 6]).repeat(2, 4)
    for name, largest in (("mxfp4", 6), ("fp8_e4m3", 448), ("fp8_e4m3fnuz", 240), ("int8", 127.5)):
        weight = load_weight(path, name)
        assert weight.format == name and (name == "mxfp4" or weight.scale[0] == 6 / largest)
        torch.testing.assert_close(dequantize(weight), values, rtol=0.06, atol=0)


@pytest.mark.parametrize("padded_rows", [160, 256])
def test_aiters_layout_follows_its_formulas_and_its_padding_is_never_read(padded_rows):
    n, b = torch.meshgrid(torch.arange(144), torch.arange(160), indexing="ij")
    data = torch.empty(144 * 160, dtype=torch.uint8)
    data[n // 16 * 16 * 160 + b // 16 * 256 + n % 16 * 16 + b % 16] = MX.data
    r, c = torch.meshgrid(torch.arange(144), torch.arange(10), indexing="ij")
    places = r // 32 * 32 * 16 + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    scale = torch.full((padded_rows * 16,), 0xFF, dtype=torch.uint8).index_put_((places,), MX.scale)
    assert_same(from_aiter(data.view(144, 160), scale.view(padded_rows, 16)), MX)
    ours = to_aiter(MX)
    assert torch.equal(ours[0].flatten(), data) and torch.equal(ours[1].flatten()[places], MX.scale)


def test_what_aiters_layout_cannot_hold_is_refused():
    with pytest.raises(SpecError, match="N a multiple of 16"):
        to_aiter(MX[:20])
    with pytest.raises(SpecError, match="weight is int8"):
        to_aiter(INT8)
    with pytest.raises(SpecError, match=r"must be \[160, 16\] or \[256, 16\]"):
        from_aiter(MX.data, MX.scale)
