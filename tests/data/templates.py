"""Chat templates that behave as those of well-known families do. None marks the assistant's text."""

from tests import tiny

# It shows thoughts only after the user's last question, and gives the last turn empty ones if it has none.
QWEN3 = r"""
{%- if tools %}{{ '<|im_start|>system\n<tools>' + tools | tojson + '</tools><|im_end|>\n' }}{% endif %}
{%- set found = namespace(question=0) %}
{%- for each in messages %}{% if each.role == 'user' %}{% set found.question = loop.index0 %}{% endif %}{% endfor %}
{%- for message in messages %}
  {%- if message.role == 'assistant' %}
    {%- set text = message.content.split('</think>')[-1].lstrip('\n') %}
    {%- set inline = message.content.rpartition('</think>')[0].split('<think>')[-1] %}
    {%- set thoughts = (message.reasoning_content or inline).strip('\n') %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index0 > found.question and (loop.last or thoughts) %}
      {{- '<think>\n' + thoughts + '\n</think>\n\n' }}
    {%- endif %}
    {{- text }}
    {%- for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\n' }}
  {%- elif message.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>' + message.content + '</tool_response><|im_end|>\n' }}
  {%- else %}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# It trims each text, and always writes the assistant's header at the end, as the first release did.
LLAMA3 = r"""<|begin_of_text|>
{%- for message in messages %}
  {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content | trim + '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"""

# It calls the assistant `model`, puts the system message into the first question, and wants the roles to alternate.
GEMMA = r"""<bos>
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if system else 0:] %}
  {%- if (message.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
  {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
  {{- (system if loop.first else '') + message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# It has no generation prompt, and shows the system message only in a question that comes last.
MISTRAL = r"""<s>
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if system else 0:] %}
  {%- if message.role == 'user' %}{{ '[INST] ' + (system if loop.last else '') + message.content + '[/INST]' }}
  {%- else %}{{ ' ' + message.content | trim + '</s>' }}{% endif %}
{%- endfor %}"""

# Its generation prompt opens the thoughts, which it strips from every turn, the last one too.
R1 = r"""
{%- for message in messages %}
  {%- if message.role == 'user' %}{{ '<|User|>' + message.content }}
  {%- else %}{{ '<|Assistant|>' + message.content.split('</think>')[-1] + '<|endoftext|>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|Assistant|><think>\n' }}{% endif %}"""

_SPECIAL = "<|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <bos> <start_of_turn> <end_of_turn>"


def tokenizer_with(template):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([*_SPECIAL.split(), "<s>", "</s>", "<|User|>", "<|Assistant|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer
