"""The least time that a workload could take: its arithmetic, at the best rate of this machine's matrix products."""

import timeit
from functools import partial

import torch
import torch.nn.functional as F
from harness import DTYPE, MODEL
from transformers import AutoConfig

from tailrace.kernels import cpu
from tailrace.model.files import fetch_model
from tailrace.system.resources import usable_cores

DECODING, TRAINING = 32, 1024  # rows of a product


def peak_rate(rows: int) -> float:
    """Operations a second in [rows, 576] x [576, 3072] on all cores, in the best moment of the fastest kernel."""
    torch.set_num_threads(usable_cores())
    x, weight = torch.randn(rows, 576, dtype=DTYPE), torch.randn(3072, 576, dtype=DTYPE)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    kernels = [
        partial(F.linear, x, weight),
        partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""),
        partial(cpu.linear, x, [weight]),
    ]
    number = 10240 // rows
    seconds = min(min(timeit.repeat(kernel, number=number, repeat=8)) for kernel in kernels) / number
    return 2 * rows * weight.numel() / seconds


def operations(prompt_tokens: float, response_tokens: float, pairs: float = 0) -> float:
    """Of a forward pass; training takes three times as many. `pairs` are of a token and a key that it attends to."""
    config = AutoConfig.from_pretrained(fetch_model(MODEL))
    queries, keys = (config.head_dim * heads for heads in (config.num_attention_heads, config.num_key_value_heads))
    layer = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    body = config.num_hidden_layers * (layer * (prompt_tokens + response_tokens) + 2 * queries * pairs)
    return 2 * (body + config.hidden_size * config.vocab_size * response_tokens)
