"""Writing and reading models with whichever transformers is imported. As a program, it takes calls as lines of JSON."""

import json
import sys
import traceback
import warnings
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TEXT = "Say what 12 + 30 is.\n\n  It is 42, naïvely."
IDS = list(range(3, 43))
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n"
SHAPE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def version():
    return transformers.__version__


def write(folder, family, changes, tokenizer_class):
    """In bfloat16 and in several files, as large models come."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | changes))
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="30KB")
    bytewise = tokenizer_class in ("PreTrainedTokenizerFast", "Qwen2TokenizerFast")
    pieces = Tokenizer(models.BPE(unk_token=None if bytewise else "<unk>"))
    if bytewise:
        pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        pieces.decoder = decoders.Metaspace(prepend_scheme="never", split=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if bytewise else [*TEXT, *"userassistant"]
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    trainer = trainers.BpeTrainer(special_tokens=[*specials.values()], initial_alphabet=alphabet, show_progress=False)
    pieces.train_from_iterator(["Say what", "It is"], trainer)
    tokenizer = getattr(transformers, tokenizer_class)(tokenizer_object=pieces, pad_token="<unk>", **specials)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (Path(folder) / "tokenizer.model").write_bytes(bytes(range(256)))


@torch.no_grad()
def logits(folder, adapter=None):
    """In the precision that config.json gives, unless there is an adapter."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32 if adapter else "auto", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    if adapter:
        with warnings.catch_warnings(action="error", category=UserWarning):  # as for keys that it does not know
            model = peft.PeftModel.from_pretrained(model, adapter)
    return model(torch.tensor([IDS])).logits[0].tolist()


def tokens(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    return [tokenizer.encode(TEXT), chat, tokenizer.encode(chat, add_special_tokens=False)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = {"result": globals()[name](*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)
