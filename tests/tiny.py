"""Small random models of the families that are shaped like Llama, with a tokenizer that has one token for each word."""

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from tailrace.model.tiers import load_model

CPU = torch.device("cpu")
EOS = 2
WORDS = ["<unk>", "<s>", "</s>", "say", "yes", "no", "red", "blue", *"0123456789", *"abcdefghijklmnopqrstuvwxyzABCDEF"]
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
OTHERS = {  # that are trained only in the plain tier, or not at all
    "mamba": {"state_size": 4},
    "xlnet": {"d_head": 8, "d_inner": 48},
    "deepseek_v32": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 12,
        "q_lora_rank": 20,
        "v_head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "index_head_dim": 16,
        "index_n_heads": 8,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 16,
    },
    "bert": {"is_decoder": True},
    "llama4_text": {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 48, "attention_chunk_size": 6},
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "gemma3_text": {**MIXED, "head_dim": 8, "query_pre_attn_scalar": 12},
}
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|pad|>", "<think>", "</think>"]


def save(folder, family="llama", seed=0, more_words=(), **changes):
    """The model has 64 tokens and the tokenizer 50, as real vocabularies are padded."""
    changes = {name: list(value) if isinstance(value, tuple) else value for name, value in changes.items()}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SHAPE | (FAMILIES | OTHERS).get(family, {}) | changes)
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start out as constants, which would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder, more_words)
    return folder


def save_classifier(folder, family="llama", **changes):
    """A reward model, whose chat template is not the policy's. Returns the network."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | {"num_labels": 1} | changes)
    network = AutoModelForSequenceClassification.from_config(config).eval()
    network.save_pretrained(folder)
    save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("red {% for message in messages %}{{ message.content }} {% endfor %}")
    return network


def reference_scores(folder, conversations):
    """Of a reward model, by plain transformers on each conversation alone."""
    network = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [network(**tokenizer.apply_chat_template(each, return_tensors="pt")).logits.item() for each in conversations]


def save_tokenizer(folder, more_words=()):
    words = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate([*WORDS, *more_words])}, unk_token="<unk>")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", pad_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = "<s> {% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def byte_tokenizer(kind="byte-level"):
    """A base model's, with a token for each byte and a ChatML template. Its only EOS is `<|endoftext|>`, id 0."""
    if kind == "byte-level":
        symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        symbols = ["▁", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(SPECIAL + symbols)}, [], byte_fallback=True))
    core.add_special_tokens(SPECIAL)
    if kind == "byte-level":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    else:  # as SentencePiece, which puts a space before any text and takes it off again
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|endoftext|>", pad_token="<|pad|>", chat_template=CHATML
    )


def ours(folder, dtype=torch.float32):
    return load_model(folder, dtype, CPU)


def reference(folder):
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def reference_logprobs(model, prompt, response, temperature=1.0):
    """Of each token of the response, by plain transformers on the one sequence."""
    tokens = torch.tensor([*prompt, *response])
    logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0]


def tokens(count, seed=0):
    return torch.randint(3, 64, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
