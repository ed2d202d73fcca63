"""What the readers apply or refuse: edited copies of the producers' files, and spellings from the field."""

import json
import os
import shutil

import checkpoints
import pytest
import torch
from safetensors.torch import load_file, save_file

from gemmcore import SpecError, dequantize, load_weight, quantize, save_weights
from gemmcore._weights.checkpoints import files
from gemmcore._weights.checkpoints.layers import Layers

DOWN = "model.layers.0.mlp.down_proj"
WEIGHT = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))


def edited(name, folder, tensors=None, **settings):
    """A copy, with other settings and with other tensors in DOWN. None removes one."""
    shutil.copytree(checkpoints.folder(name), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        stored = load_file(file := folder / "model.safetensors")
        stored |= {f"{DOWN}.{name}": each for name, each in tensors.items()}
        save_file({key: each.clone() for key, each in stored.items() if each is not None}, file)
    return folder


def written(folder, tensors, config=None):
    save_file({f"up.{name}": each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def int32(*words):
    return torch.tensor([words]).to(torch.int32)


def gptq_values(folder, zeros, **config):
    """Of a layer of 8 × 32 whose codes are all 8, with scales of 1."""
    tensors = {"qweight": int32(0x88888888).expand(4, 8), "qzeros": int32(zeros), "scales": torch.ones(1, 8)}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32} | config
    return dequantize(load_weight(written(folder, tensors, config), "up"))[:, 0].tolist()


def test_in_gptq_v1_a_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    assert gptq_values(tmp_path, 0x7777776F, sym=False) == [8, *[0] * 7]
    assert gptq_values(tmp_path, 0x88888880, sym=False, checkpoint_format="gptq_v2") == [8, *[0] * 7]


@pytest.mark.parametrize("zeros", [0x77777777, 0x88888888])
def test_symmetric_gptq_has_the_middle_zero_point_whatever_is_stored(tmp_path, zeros):
    assert gptq_values(tmp_path, zeros, sym=True) == [0] * 8


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("auto-round-gptq", {"bits": 3}, "3-bit"),
        ("auto-round-gptq", {"group_size": 48}, "group_size is 48"),
        ("auto-round-gptq", {"group_size": 32}, "scales has shape"),
        ("auto-round-gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("auto-round-gptq", {"checkpoint_format": "bitblas"}, "bitblas"),
        ("auto-round-gptq", {"dynamic": {"+:(": {}}}, "not a regular expression"),
        ("auto-round-gptq", {"quant_method": "bitsandbytes"}, "NF4"),
        ("auto-round-gptq", {"quant_method": "gguf"}, "GGUF"),
        ("auto-round-awq", {"version": "gemv"}, "gemv"),
        ("auto-round-mixed", {"packing_format": "auto_round:other"}, "auto_round:other"),
        ("llmcompressor-fp8", {"transform_config": ROTATED}, "transform_config"),
        ("llmcompressor-fp8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("llmcompressor-fp8", {"config_groups": 3}, "config_groups"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("quark-mxfp4", {"algo_config": [{"name": "rotation", "r4": True}]}, "rotation"),
        ("quark-mxfp4", {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, name, settings, cause):
    with pytest.raises(SpecError, match=cause):
        load_weight(edited(name, tmp_path, **settings), DOWN)
    assert load_weight(tmp_path, "model.norm").shape == (128,)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    "extra", ["pre_quant_scale", "input_rotation", "R4_input.weight", "SCB", "weight.absmax", "anything"]
)
def test_a_tensor_that_is_not_applied_is_refused_by_name(tmp_path, extra, has_config):
    edited("llmcompressor-fp8", tmp_path, {extra: torch.ones(128)})
    if not has_config:
        (tmp_path / "config.json").unlink()
    with pytest.raises(SpecError, match=f"(what|has|has a) {extra}"):
        load_weight(tmp_path, DOWN)


@pytest.mark.parametrize("extra", ["pre_quant_scale", "input_rotation", "R4_input.weight"])
def test_a_weight_in_floats_is_refused_for_those_too(tmp_path, extra):
    with pytest.raises(SpecError, match=extra):
        load_weight(written(tmp_path, {"weight": WEIGHT, extra: WEIGHT[0]}), "up")
    assert torch.equal(load_weight(written(tmp_path, {"weight": WEIGHT, "mean": WEIGHT[0]}), "up"), WEIGHT)


@pytest.mark.parametrize(
    ("name", "tensors", "cause"),
    [
        ("llmcompressor-w4a16-asym", {"weight_zero_point": None}, "weight_zero_point is missing"),
        ("llmcompressor-w4a16-asym", {"weight_shape": torch.tensor([128, 64])}, "weight_shape is"),
        ("llmcompressor-nvfp4", {"weight_global_scale": None}, "weight_global_scale is missing"),
        ("llmcompressor-fp8", {"weight_zero_point": torch.ones(1)}, "weight_zero_point is not zero"),
        ("gptqmodel-v1-act-order", {"g_idx": None}, "g_idx is missing"),
        ("gptqmodel-v1-act-order", {"g_idx": torch.full([128], 9, dtype=torch.int32)}, "g_idx does not"),
    ],
)
def test_a_layer_that_contradicts_its_config_is_refused(tmp_path, name, tensors, cause):
    with pytest.raises(SpecError, match=cause):
        load_weight(edited(name, tmp_path, tensors), DOWN)


@pytest.mark.parametrize(
    ("name", "file"), [("gptqmodel-v1-act-order", "quantize_config"), ("modelopt-nvfp4", "hf_quant_config")]
)
def test_the_config_may_be_in_the_producers_own_file(tmp_path, name, file):
    (edited(name, tmp_path) / "config.json").write_text("{}", "utf-8-sig")
    assert (tmp_path / f"{file}.json").exists() and Layers(tmp_path).description
    expected = dequantize(load_weight(checkpoints.folder(name), DOWN))
    assert torch.equal(dequantize(load_weight(tmp_path / "model.safetensors", DOWN)), expected)


CODES = WEIGHT.to(torch.float8_e4m3fn)
POWERS = torch.tensor([[0.5, 2], [4, 2**-20]])
IN_BLOCKS = CODES.float() * POWERS.repeat_interleave(128, 0).repeat_interleave(128, 1)
E8M0 = POWERS.to(torch.float8_e8m0fnu)
INT8, MXFP4 = quantize(WEIGHT, "int8"), quantize(WEIGHT, "mxfp4")
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    ("tensors", "config", "expected"),
    [
        ({"weight": CODES, "weight_scale_inv": E8M0}, BLOCK_FP8, IN_BLOCKS),
        ({"weight": CODES, "scale": E8M0.view(torch.uint8)}, BLOCK_FP8, IN_BLOCKS),
        ({"weight": CODES, "weight_scale": POWERS.view(2, 1, 2, 1)}, {"quant_algo": "FP8_PB_WO"}, IN_BLOCKS),
        (
            {"weight": CODES, "weight_scale_inv": torch.tensor(2.0)},
            {"quant_method": "fp8"},
            2 * CODES.float(),
        ),
        ({"weight": CODES, "qscale_weight": torch.tensor(2.0)}, {"quant_method": "fp8"}, 2 * CODES.float()),
        (
            {"weight": CODES, "weight_scale": WEIGHT[:, :1]},
            {"quant_method": "fbgemm_fp8"},
            CODES.float() * WEIGHT[:, :1],
        ),
        ({"weight": MXFP4.data.view(torch.int8), "scale": MXFP4.scale}, None, dequantize(MXFP4)),
        (
            {"weight": INT8.data, "weight_scale": INT8.scale, "weight_zero_point": torch.zeros(256).char()},
            None,
            dequantize(INT8),
        ),
    ],
)
def test_other_spellings_load(tmp_path, tensors, config, expected, has_config):
    folder = written(tmp_path, tensors, config if has_config else None)
    assert torch.equal(dequantize(load_weight(folder, "up")), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int4"},
        {"format": "int4", "group_size": 32, "zero_point": True},
        {"format": "int8", "group_size": 64},
        {"format": "int8", "group_size": -1, "zero_point": True},
        {"format": "nvfp4"},
        {"format": "nvfp4", "scale": "tensor"},
        {"format": "mxfp8"},
    ],
    ids=str,
)
def test_our_own_tensors_load_with_or_without_the_table(tmp_path, options):
    weight = quantize(WEIGHT.half(), **options)
    save_weights(file := tmp_path / "model.safetensors", {"up": weight})
    for _ in range(2):
        found = load_weight(file, "up")
        assert found.scaling == weight.scaling and torch.equal(dequantize(found), dequantize(weight))
        save_file({key: each.clone() for key, each in load_file(file).items()}, file)


def test_gguf_is_named(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(SpecError, match="GGUF"):
            load_weight(path, "up")


@pytest.mark.parametrize("dtype", files.DTYPES.values(), ids=str)
def test_a_tensor_of_any_type_is_read_as_safetensors_wrote_it(tmp_path, dtype):
    data = torch.arange(32, dtype=torch.uint8).view(2, 16) % (2 if dtype == torch.bool else 32)
    tensors = {"first": torch.ones(3), "tensor": data.view(dtype), "empty": torch.empty(0, 2, dtype=dtype)}
    save_file(tensors, file := tmp_path / "model.safetensors")
    checkpoint = files.checkpoint_at(file)
    assert checkpoint.read("tensor").dtype == dtype and checkpoint.read("empty").shape == (0, 2)
    assert torch.equal(checkpoint.read("tensor").view(torch.uint8), data)


def test_the_index_says_which_files_count(tmp_path):
    folder = edited("llmcompressor-w4a16", tmp_path)
    expected = dequantize(load_weight(folder, DOWN))
    save_file({f"{DOWN}.weight_packed": WEIGHT, "extra": WEIGHT[0].clone()}, folder / "other.safetensors")
    assert torch.equal(dequantize(load_weight(folder, DOWN)), expected)
    assert torch.equal(load_weight(folder, "extra"), WEIGHT[0])
    homes = json.loads((folder / files.INDEX).read_text())["weight_map"]
    (folder / homes[f"{DOWN}.weight_packed"]).unlink()
    with pytest.raises(SpecError, match=f"cannot read .*{homes[f'{DOWN}.weight_packed']}"):
        load_weight(folder, DOWN)
    for index, cause in (({"weight_map": {"up": "../up"}}, "outside its folder"), ({}, "needs a weight_map")):
        (folder / files.INDEX).write_text(json.dumps(index))
        with pytest.raises(SpecError, match=cause):
            load_weight(folder, "up")


def test_an_index_and_a_header_are_parsed_once_until_they_change(tmp_path, monkeypatch):
    def write(value):
        tensors = {f"{each}.weight": torch.full([2, value], value) / 1 for each in range(50)}
        save_file(tensors, tmp_path / "all.safetensors")
        (tmp_path / files.INDEX).write_text(
            json.dumps({"weight_map": dict.fromkeys(tensors, "all.safetensors")})
        )

    parsed, loads = [], json.loads
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    for value in (1, 2):
        write(value)
        os.utime(tmp_path / files.INDEX, ns=(value, value))
        assert all(load_weight(tmp_path, str(each)).eq(value).all() for each in range(50))
        assert len(parsed) == 2 * value
