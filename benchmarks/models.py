"""Every causal language model that the installed transformers defines, against transformers itself.

python benchmarks/models.py [TYPE ...] [--prompt-tokens N] [--table docs/models.md]

Each type is built tiny and random from one generic configuration, and is loaded as a run would load it. On a group of
three, the engine's greedy tokens and log-probabilities and the trainer's log-probabilities and gradients are compared
with those of transformers on each whole sequence. The exit status is 1 if any model is accepted and then disagrees.
"""

import argparse
import re
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tailrace.config import load_settings
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request, complete
from tailrace.engine.plain import PlainEngine
from tailrace.engine.sampler import Sampling
from tailrace.errors import InputError
from tailrace.group import Group, Prompt, Response
from tailrace.model.adapter import Fit
from tailrace.model.loading import build_network, network_class
from tailrace.model.tiers import load_model
from tailrace.run.model_checks import fetch_checked
from tailrace.trainer.parts import Part
from tailrace.trainer.policy import Policy

CPU = torch.device("cpu")
NEW_TOKENS, TOLERANCE = 5, 1e-3
WORDS = ["model.dtype=float32", "rollout.max_response_tokens=16"]
LAYERS = 4
# By pattern, for whichever of these a type's configuration has. Windows are short, so that they take effect.
TINY = {
    r".*vocab_size.*": 128,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|attention_hidden_size": 64,
    r"lru_width|out_hidden_size": 64,
    r"num_hidden_layers|n_layers?|num_layers|decoder_layers|encoder_layers|depth": LAYERS,
    r"num_attention_heads|n_heads?|num_heads|(de|en)coder_attention_heads|(swa_)?num_key_value_heads": 4,
    r"(\w+_)?head_dim|d_head|kv_channels": 16,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|n_inner|d_inner|dff)": 32,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_(tok|token)|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|n_groups|mamba_n_groups": 1,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|mamba_d_state|ssm_state_size|state_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_head": 16,
    r"mamba_d_ssm": 128,
    r"linear_num_(key|value)_heads": 4,
    r"sliding_window|window_size|attention_chunk_size|attention_window_size|(mamba_)?chunk_size": 6,
    r"num_kv_shared_layers": 0,
}
REQUIRED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")  # some have no default


def tiny(settings: dict) -> dict:
    """Shrink a configuration, given as a dictionary."""
    depth = next((settings[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if settings.get(key)), None)
    for key, value in settings.items():
        size = next((TINY[pattern] for pattern in reversed(TINY) if re.fullmatch(pattern, str(key))), None)
        if key == "per_layer_config":
            settings[key] = {}
        elif isinstance(value, dict):
            tiny(value)
        elif isinstance(value, list) and len(value) == depth:  # one of each kind of layer, as far as there is room
            kinds = list(dict.fromkeys(value)) if isinstance(value[0], str) else value
            settings[key] = [size or each for each in (kinds * LAYERS)[:LAYERS]]
        elif size is not None and (value > 0 if type(value) is int else key in REQUIRED):
            settings[key] = size
        elif re.fullmatch(r".*token_(id|index)", str(key)) and value is not None:
            settings[key] = {"pad": 0, "bos": 1, "eos": 2}.get(key[:3], 127)
    if "qk_rope_head_dim" in settings:
        settings |= {key: size for key, size in {"head_dim": 8, "qk_head_dim": 16}.items() if key in settings}
    elif settings.get("num_key_value_heads"):
        settings["num_key_value_heads"] = 2
    return settings


def build(kind: str, folder: Path) -> torch.nn.Module:
    """Save a random model, and return it as transformers loads it. Raises unless it generates."""
    config = AutoConfig.for_model(kind)
    settings = tiny(config.to_dict()) | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})
    config = type(config).from_dict(settings | {"is_encoder_decoder": False})
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in build_network(config, "eager").parameters()) > 100e6:
            raise ValueError("the generic configuration leaves it large")
    torch.manual_seed(0)
    network = build_network(config, "eager")
    for parameter in network.parameters():  # as they start, many are constants or too small to matter
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim < 2 else parameter.shape[-1] ** -0.5 / 2)
    network.save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    loaded = network_class(config).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    for name, parameter in network.named_parameters():  # loading unfreezes such things as a table of sines
        loaded.get_parameter(name).requires_grad_(parameter.requires_grad)
    loaded(input_ids=torch.arange(3, 9)[None], use_cache=False)
    return loaded


def logprobs_of(reference: torch.nn.Module, prompt: list[int], response: list[int]) -> torch.Tensor:
    """Return the distribution of each token of the response, [tokens, vocabulary]."""
    logits = reference(input_ids=torch.tensor([prompt + response]), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(1)


def errors(folder: Path, reference: torch.nn.Module, fit: Fit, length: int) -> dict[str, float]:
    prompt = torch.randint(3, 120, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    model = load_model(folder, torch.float32, CPU, fit)
    engine = (Engine if model.shares_prefixes else PlainEngine)(model, kv_tokens=4 * length + 64)
    samplings = [Sampling(0.0), Sampling(), Sampling()]  # one greedy response, and two that differ from it
    requests = [Request(prompt, NEW_TOKENS + index, each, seed=str(index)) for index, each in enumerate(samplings)]
    responses = complete(engine, requests)
    distributions = [logprobs_of(reference, prompt, response.tokens) for response in responses]
    tokens = torch.tensor([token for response in responses for token in response.tokens])
    expected = torch.cat(distributions).gather(1, tokens[:, None])[:, 0]
    weights = torch.linspace(-1, 2, len(tokens))
    (weights * expected).sum().backward()
    expected = expected.detach()

    group = Group(Prompt(0, prompt), [Response() for _ in responses])
    root = group.add_segment(torch.tensor(prompt))
    for index, response in enumerate(responses):
        group.add_segment(torch.tensor(response.tokens), root, index)
    policy = Policy(load_model(folder, torch.float32, CPU, fit), torch.float32, load_settings(*WORDS))
    hidden, targets = policy.forward([Part.whole(group)])
    trained = policy.head.backward(hidden, targets, lambda rows, output: (weights[rows] * output.logprobs).sum())
    gradients = {name: each.grad for name, each in reference.named_parameters() if each.grad is not None}
    masters = policy.optimizer.masters
    differences = torch.stack([(masters[name].grad - gradient).norm() for name, gradient in gradients.items()])
    sizes = torch.stack([gradient.norm() for gradient in gradients.values()])
    sampled = torch.tensor([logprob for response in responses for logprob in response.logprobs])
    return {
        "greedy": float((distributions[0].detach().amax(1) - expected[:NEW_TOKENS]).max()),
        "rollout": float((sampled - expected).abs().max()),
        "training": float((trained.logprobs - expected).abs().max()),
        "gradient": float((differences / (sizes + sizes.median())).max()),
    }


def survey(kind: str, length: int) -> tuple[str, str]:
    """Return a tier, "refused", "not built" or "WRONG", and the details."""
    with tempfile.TemporaryDirectory() as name:
        try:
            reference = build(kind, folder := Path(name))
        except Exception as error:
            return "not built", f"{type(error).__name__}: {error}"
        began = time.process_time()
        try:
            _, fit = fetch_checked(load_settings(*WORDS, f"data.max_prompt_tokens={length}"), name)
        except InputError as error:
            return "refused", str(error).replace(name, "it")
        seconds = time.process_time() - began
        try:
            found = errors(folder, reference, fit, length)
        except Exception as error:
            return "WRONG", f"{fit.tier}, and then {type(error).__name__}: {error}"
    worst = max(found, key=lambda key: found[key] if found[key] == found[key] else torch.inf)
    details = f"{worst} {found[worst]:.0e}, checked in {seconds:.1f} s. {fit.reason}"
    return (str(fit.tier), details) if found[worst] <= TOLERANCE else ("WRONG", f"{fit.tier}, {details}")


def write_table(page: Path, kinds: dict[str, list[str]]) -> None:
    rows = ["| Outcome | Types | `model_type` |", "|---|---|---|"]
    for outcome in ("fast", "packed", "plain", "refused", "not built"):
        rows.append(f"| {outcome} | {len(kinds[outcome])} | {', '.join(kinds[outcome])} |")
    table = "\n".join(rows) + "\n"
    page.write_text(re.sub(r"\| Outcome \| Types .*\n(\|.*\n)*", lambda _: table, page.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--prompt-tokens", type=int, default=11)
    parser.add_argument("--table", type=Path, help="a page whose table of outcomes is to be replaced")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    kinds = defaultdict(list)
    for kind in arguments.types:
        outcome, details = survey(kind, arguments.prompt_tokens)
        kinds[outcome].append(kind)
        print(f"{kind:28} {outcome:10} {' '.join(details.split()):.230}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{len(v)} {k}" for k, v in sorted(kinds.items())))
    if arguments.table:
        write_table(arguments.table, kinds)
    sys.exit(1 if kinds["WRONG"] else 0)


if __name__ == "__main__":
    main()
