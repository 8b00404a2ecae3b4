import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from tailrace.data import PromptSet

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'robot' %}{{ raise_exception('unknown role') }}{% endif %}"
    "{{ message.role[0] }}:{{ message.content }}|"
    "{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}{% if think %}hm{% endif %}"
)


@pytest.fixture
def tokenizer():
    """One token a character. It adds BOS (id 1), and its template writes one too: a string costs 6 tokens more."""
    symbols = ["<unk>", "<s>", "</s>", "\n", *map(chr, range(32, 127))]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


@pytest.fixture
def save(tmp_path):
    """Save text, bytes or rows under a name, whose suffix chooses the format of rows."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".parquet":
            pq.write_table(
                content if isinstance(content, pa.Table) else pa.Table.from_struct_array(pa.array(content)), path
            )
        elif path.suffix == ".arrow":
            table = pa.Table.from_struct_array(pa.array(content))
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table)
        elif path.suffix == ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in content))
        elif path.suffix == ".json":
            path.write_text(json.dumps(content, indent=2))
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                columns = list(dict.fromkeys(key for row in content for key in row))
                writer = csv.DictWriter(file, columns, delimiter="\t" if path.suffix == ".tsv" else ",")
                writer.writeheader()
                for row in content:
                    writer.writerow({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()})
        return str(path)

    return save


@pytest.fixture
def load(tokenizer):
    def load(*paths, max_tokens=200, **settings):
        return PromptSet(paths, tokenizer, max_tokens=max_tokens, **settings)

    return load


@pytest.fixture
def read(load):
    def read(*paths, **settings):
        prompts = load(*paths, **settings)
        return [prompts.get(row) for row in range(len(prompts))]

    return read
