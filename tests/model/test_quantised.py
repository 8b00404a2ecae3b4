"""Quantised sources, against values that are worked out one at a time."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import InputError
from tailrace.model.files import fetch_model
from tailrace.model.loading import load_network
from tailrace.model.tensors import Reader
from tests.model.test_loading import assert_equal, export, reference

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
METHODS = {
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}),
    "blocks": ("deepseek_v3", {"quant_method": "fp8", "weight_block_size": [16, 12]}),  # so that last blocks are short
    "whole": ("mistral3", {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}),
}


def as_mxfp4(key, like):
    """like: [experts, inputs, outputs]. Each 32 inputs share an exponent, and a byte has its first value low."""
    experts, inputs, outputs = like.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
    codes, exponents, value = blocks.tolist(), scales.tolist(), []
    for expert, row, column in itertools.product(*map(range, like.shape)):
        code = codes[expert][column][row // 32][row % 32 // 2] >> 4 * (row % 2) & 15
        value.append((-1) ** (code // 8) * E2M1[code % 8] * 2.0 ** (exponents[expert][column][row // 32] - 127))
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, torch.tensor(value).view(like.shape)


def as_fp8(key, like, block):
    weight = (10 * like).to(torch.float8_e4m3fn)
    if block is None:
        scale = torch.rand(()) / 8
        others = {f"{key}_scale_inv": scale, key.replace(".weight", ".activation_scale"): torch.ones(())}
        return {key: weight, **others}, weight.float() * scale
    value = weight.float()
    rows = [row.split(block[1], 1) for row in value.split(block[0])]
    scales = torch.rand(len(rows), len(rows[0])) / 8
    for i, j in itertools.product(*map(range, scales.shape)):
        rows[i][j].mul_(scales[i, j])
    return {key: weight, f"{key}_scale_inv": scales}, value


def quantise(folder, root, method):
    """Return a quantised copy of the model, and one with the same values in float32."""
    torch.manual_seed(0)
    config, stored, plain = METHODS[method][1], {}, {}
    weights = load_file(folder / "model.safetensors") | {"mtp.up_proj.weight": torch.randn(20, 32)}
    for key, weight in weights.items():
        if method == "mxfp4" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parts, plain[key] = as_mxfp4(key, weight)
        elif method != "mxfp4" and key.endswith("proj.weight") and "vision" not in key:
            parts, plain[key] = as_fp8(key, weight, config["weight_block_size"])
        else:
            parts, plain[key] = {key: weight}, weight
        stored |= parts
    for name, tensors in (("quantised", stored), ("plain", plain)):
        save_file(tensors, shutil.copytree(folder, root / name) / "model.safetensors")
    file = root / "quantised/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    return root / "quantised", root / "plain"


@pytest.mark.parametrize("method", METHODS)
def test_it_is_loaded_and_exported_dequantised(tiny_model, tmp_path, method):
    source, plain = quantise(tiny_model(METHODS[method][0], intermediate_size=64), tmp_path, method)
    expected, reader = reference(plain), Reader(fetch_model(str(source)))
    values = dict(expected.named_parameters())
    assert_equal({name: reader.fill(name, torch.empty(each.shape)) for name, each in values.items()}, values)
    loaded = load_network(source, torch.float32, "eager")
    assert_equal(loaded.state_dict(), expected.state_dict())
    ids = torch.arange(3, 12)[None]
    torch.testing.assert_close(loaded(ids).logits, expected(ids).logits)

    target = export(source, values, tmp_path / "export")
    assert_equal(load_file(target / "model.safetensors"), load_file(plain / "model.safetensors"))
    assert "quantization_config" not in (target / "config.json").read_text()


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, r"o_proj\.weight is quantised \(F8_E4M3\)"), (torch.ones(1, 1), r"blocks of 16 by 12 .* need \[2, 4\]")],
)
def test_missing_or_misshapen_scales_are_refused(tiny_model, tmp_path, scales, message):
    source, _ = quantise(tiny_model("deepseek_v3"), tmp_path, "blocks")
    weights = load_file(source / "model.safetensors") | {"model.layers.0.self_attn.o_proj.weight_scale_inv": scales}
    save_file({key: each for key, each in weights.items() if each is not None}, source / "model.safetensors")
    with pytest.raises(InputError, match=message):
        fetch_model(str(source))
