"""Each stand-in, over a tree and then token by token, against transformers' own layer run on each whole path."""

import copy
import importlib

import pytest
import torch
import transformers

from tailrace.kernels import recurrence
from tailrace.model.recurrent import STAND_INS

pytestmark = pytest.mark.usefixtures("kernels")

COMMON = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 8}
LAYERS = [
    ("Lfm2ShortConv", "lfm2", {"conv_bias": True}),
    ("Lfm2MoeShortConv", "lfm2_moe", {"num_hidden_layers": 1, "layer_types": ["conv"]}),
    ("Lfm3ShortConv", "lfm3", {}),
    ("Qwen3_5GatedDeltaNet", "qwen3_5_text", DELTA),
    ("Qwen3_5GatedDeltaNet", "qwen3_5_text", DELTA | {"hidden_act": "gelu"}),
    ("Qwen3_5MoeGatedDeltaNet", "qwen3_5_moe_text", DELTA),
    ("Qwen4TextGatedDeltaNet", "qwen4_text", DELTA | {"output_gate_type": "sigmoid"}),
    ("Qwen4MoeTextGatedDeltaNet", "qwen4_moe_text", DELTA | {"output_gate_type": "silu"}),
    ("Qwen4ExpTextGatedDeltaNet", "qwen4_exp_text", DELTA),
    ("LaraMiniGatedDeltaNet", "lara_mini", DELTA),
    ("Qwen3NextGatedDeltaNet", "qwen3_next", DELTA),
    ("OlmoHybridGatedDeltaNet", "olmo_hybrid", DELTA),
    ("GraniteMoeHybridMambaLayer", "granitemoehybrid", MAMBA | {"time_step_limit": (0.05, 0.2)}),
    ("BambaMixer", "bamba", MAMBA | {"mamba_proj_bias": True}),
    ("NemotronHMamba2Mixer", "nemotron_h", {"mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "chunk_size": 8}),
    ("Mamba2Mixer", "mamba2", {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 6, "chunk_size": 8}),
    ("Zamba2MambaMixer", "zamba2", {"n_mamba_heads": 4, "mamba_d_state": 6, "chunk_size": 8}),
    ("FalconH1Mixer", "falcon_h1", MAMBA | {"mamba_d_ssm": 32, "ssm_in_multiplier": 0.7}),
    ("FalconH1Mixer", "falcon_h1", MAMBA | {"mamba_d_ssm": 32, "mamba_rms_norm": True}),
]
each_layer = pytest.mark.parametrize("name, model_type, settings", LAYERS, ids=[layer[1] for layer in LAYERS])

TABLE = [[0, 9, -1, 0], [9, 10, 0, 1], [10, 14, 1, 2], [14, 16, 1, 3], [16, 21, 0, 4], [21, 24, -1, 5]]
PATHS = [[*range(14)], [*range(10), 14, 15], [*range(9), *range(16, 21)], [21, 22, 23]]


class Layout:
    """It keeps states, as an engine does, if it is given a dictionary for them."""

    def __init__(self, table, stores=None):
        self.chains, self.stores = recurrence.Chains(torch.tensor(table)), stores

    def states(self, *shape):
        return None if self.stores is None else self.stores.setdefault(shape, torch.full((2, *shape), torch.nan))

    def convolve(self, x, weight, bias, **options):
        states = self.states(weight.shape[1] - 1, len(weight))
        return recurrence.convolve(x, weight, bias, self.chains, states, **options)

    def recur(self, query, key, value, log_decay, beta, **options):
        states = self.states(value.shape[1], key.shape[2], value.shape[2])
        return recurrence.recur(query, key, value, log_decay, beta, self.chains, states, **options)


def original_and_stand_in(name, model_type, settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **settings)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    torch.manual_seed(0)
    original = getattr(module, name)(config, 0)
    for parameter_name, parameter in original.named_parameters():
        torch.nn.init.normal_(parameter, -1.5 if parameter_name in ("A_log", "dt_bias") else 0, 0.4)
    if model_type == "falcon_h1":  # its model gives the layer this
        original.register_buffer("mup_vector", torch.rand(1, 1, original.in_proj.out_features), persistent=False)
    return original, STAND_INS[name](copy.deepcopy(original))


def assert_near(actual, expected, tolerance=3e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def test_every_stand_in_is_tested():
    assert {layer[0] for layer in LAYERS} == set(STAND_INS)


@each_layer
def test_a_tree_gives_the_values_and_gradients_of_its_paths(name, model_type, settings):
    original, stand_in = original_and_stand_in(name, model_type, settings)
    assert list(stand_in.state_dict()) == list(original.state_dict())
    x, grad = torch.randn(1, 24, 16, requires_grad=True), torch.randn(1, 24, 16)
    out = stand_in(hidden_states=x, layout=Layout(TABLE), cache=None, attention_mask=None)
    actual = torch.cat([out[:, path] for path in PATHS], 1)
    expected = torch.cat([original(x[:, path]) for path in PATHS], 1)
    assert_near(actual, expected)
    grad = torch.cat([grad[:, path] for path in PATHS], 1)
    ours = torch.autograd.grad(actual, [x, *stand_in.parameters()], grad)
    for each, theirs in zip(ours, torch.autograd.grad(expected, [x, *original.parameters()], grad), strict=True):
        assert_near(each, theirs)


@each_layer
@torch.no_grad()
def test_two_responses_decode_from_one_prompts_state(name, model_type, settings):
    original, stand_in = original_and_stand_in(name, model_type, settings)
    prompt, responses, stores = torch.randn(1, 5, 16), torch.randn(2, 4, 16), {}
    stand_in(prompt, layout=Layout([[0, 5, -1, 0]], stores))
    tables = [[[1, 2, 0, 1], [0, 1, 0, 0]]] + [[[0, 1, 0, 0], [1, 2, 1, 1]]] * 3
    steps = [stand_in(responses[None, :, at], layout=Layout(table, stores))[0] for at, table in enumerate(tables)]
    assert_near(torch.stack(steps, 1), original(torch.cat([prompt.expand(2, -1, -1), responses], 1))[:, 5:])


@each_layer
def test_bfloat16_stays_near_transformers(name, model_type, settings):
    original, stand_in = (layer.bfloat16() for layer in original_and_stand_in(name, model_type, settings))
    x = torch.randn(1, 12, 16).bfloat16()
    assert_near(stand_in(x, layout=Layout([[0, 12, -1, 0]])), original(x), 0.04)
