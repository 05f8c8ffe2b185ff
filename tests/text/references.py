"""What transformers makes of our test templates and images. `make` writes it down; it alone needs transformers."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.text.tiny_tokenizer import TEMPLATE, THINKING_TEMPLATE, write_tokenizer

PROMPTS, PIXELS = Path(__file__).with_name("reference_prompts.json"), Path(__file__).with_name("reference_pixels.npy")

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Say <b>what</b> it's like in Zürich & elsewhere",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    }
]
CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Grüße, 世界 🌍\r\n"},
    {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "And <|end|> now?"},
]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich", "days": 2}}}
TOOL_CHAT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "No."},
]

_WHITESPACE = """\
{% for message in messages %}
    {% if message.role == 'system' %}
[{{ message.content | trim }}]
    {% else %}
  {{ loop.index }}/{{ loop.length }} {{ message['role'] | upper }}: {{ message.content }}
    {%+ endif %}
{% endfor %}
{# a comment #}
{{ eos_token }}{{ pad_token }}{{ unknown }}{{ tools is none }}{{ documents is none }}
"""
_CONTROL = """\
{%- set seen = namespace(count=0) -%}
{%- macro shout(text) %}{{ text.strip().split(' ')[0] }}!{% endmacro -%}
{%- for message in messages[::-1] %}
  {%- if message.role == 'system' %}{% break %}{% endif %}
  {%- if message.role == 'user' %}{% set seen.count = seen.count + 1 %}{% continue %}{% endif %}
  {%- generation %}{% set hidden = 1 %}{{ shout(message.reasoning_content) }} {{ message.thinking }}{% endgeneration %}
  {{- hidden }}
{%- endfor %}{{ seen.count }} {{ strftime_now('%Y') | length }} {{ dict(a=1) }} {{ mood }}"""
_TOOLS = """\
{{ tools | tojson }}
{{ tools[0].function | tojson(indent=2) }}
{{ tools | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
{% for message in messages %}{{ message.role }} {{ message.tool_call_id }} {{ message.content }}
{% for call in message.tool_calls %}{{ call.id }} {{ call.function.arguments | tojson }}
{% for key, value in call.function.arguments | items %}{{ key }}={{ value }};{% endfor %}{% endfor %}{% endfor %}"""
_NAMED = [{"name": "default", "template": "plain {{ messages | length }}"}, {"name": "tool_use", "template": _TOOLS}]
_FILES = {
    "chat_template.jinja": "file {{ bos_token }}\n",
    "additional_chat_templates/tool_use.jinja": "{{ tools | length }}",
}

# name: (the template in tokenizer_config.json, other files, messages, tools, template variables)
CASES = {
    "plain": (TEMPLATE, {}, CHAT, None, {}),
    "thinking_off": (THINKING_TEMPLATE, {}, CHAT, None, {"enable_thinking": False}),
    "whitespace": (_WHITESPACE, {}, CHAT, None, {}),
    "control": (_CONTROL, {}, CHAT, None, {"mood": ["calm", None]}),
    "tools": (_TOOLS, {}, TOOL_CHAT, TOOLS, {}),
    "named_default": (_NAMED, {}, CHAT, None, {}),
    "named_tool_use": (_NAMED, {}, TOOL_CHAT, TOOLS, {}),
    "file_beats_config": (TEMPLATE, _FILES, CHAT, None, {}),
    "file_for_tools": (TEMPLATE, _FILES, TOOL_CHAT, TOOLS, {}),
}

IMAGE_SIZE, MEAN, STD = 14, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IMAGE_CASES = [(width, height, pad) for width, height in ((50, 31), (9, 20)) for pad in (True, False)]


def write_case(folder, name):
    template, files, *_ = CASES[name]
    write_tokenizer(folder, template)
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    return folder


def picture(width, height):
    return Image.fromarray(np.random.RandomState(width).randint(0, 256, (height, width, 3), np.uint8))


def make():
    from transformers import AutoTokenizer, CLIPImageProcessor

    prompts = {}
    for name, (_, _, messages, tools, variables) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = AutoTokenizer.from_pretrained(write_case(Path(folder), name))
        options = {"tools": tools, "add_generation_prompt": True, **variables}
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        tokens = tokenizer.apply_chat_template(messages, return_dict=False, **options)
        prompts[name] = {"text": text, "token_count": len(tokens), "token_sum": sum(tokens)}
    PROMPTS.write_text(json.dumps(prompts, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    processor = CLIPImageProcessor(size={"shortest_edge": IMAGE_SIZE}, crop_size=IMAGE_SIZE)
    pixels = []
    for width, height, pad in IMAGE_CASES:
        image = np.asarray(picture(width, height))
        if pad:
            side = max(width, height)
            square = np.full((side, side, 3), (122, 116, 104), np.uint8)
            square[(side - height) // 2 :][:height, (side - width) // 2 :][:, :width] = image
            image = square
        pixels.append(processor(Image.fromarray(image), return_tensors="np").pixel_values[0].transpose(1, 2, 0))
    np.save(PIXELS, np.stack(pixels))
