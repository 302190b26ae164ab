"""Small templates of our own with the habits of each family's, and a vocabulary that has their tags."""

import numpy as np
from gguf import TokenType

from strata_jax import Tokenizer
from tests.support import tiny, vocabularies

_TAGS = {
    "<tool_call>": TokenType.USER_DEFINED,
    "</tool_call>": TokenType.USER_DEFINED,
    "<|tool_call|>": TokenType.CONTROL,
    "<|start_of_role|>": TokenType.CONTROL,
}
CALL, END_CALL, GRANITE_CALL, ROLE = range(len(tiny.TOKENS), len(tiny.TOKENS) + len(_TAGS))

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
TEMPLATES = {
    # As Flash-Next's: it opens the thinking, and raises on a late system message and on most efforts.
    "xml": (
        "{% if reasoning_effort | default('low') not in ('low', 'xhigh') %}{{ raise_exception('effort') }}{% endif %}"
        "{{ reasoning_effort }}" + _TOOLS + "{% for m in messages %}"
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
        "{% endif %}{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n{{ v if v is string else v | tojson }}"
        "{{ '\n' }}</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
        "{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}{% endif %}"
    ),
    # As Qwen3's: the model opens its thinking, and unknown roles vanish.
    "hermes": (
        _TOOLS + "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
    ),
    # As Granite 3.1's: it has the date, and ignores past calls.
    "granite": (
        "{{ strftime_now('%Y-%m-%d') }}{% if tools %} Use <|tool_call|>: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_of_role|>assistant\n{% endif %}"
    ),
}

# Families whose turns are marked by tokens of their own.
OWN_TEMPLATES = {
    # As gpt-oss's: it takes any effort, shows one call for each message, and needs descriptions and `thinking`.
    "harmony": (
        "<|start|>system<|message|>{{ reasoning_effort }}{% for t in tools %}"
        "{{ t.function.name + ' ' + t.function.description }}{% endfor %}<|end|>"
        "{% for m in messages %}"
        "{% if m.thinking and m.tool_calls and m.content %}{{ raise_exception('both') }}{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% if m.thinking or m.content %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
        "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    # As Gemma 4's: results are shown within the turn of their calls, which text beside the calls then ends.
    "gemma": (
        "{{ bos_token }}{% for t in tools %}<|tool>{{ t | tojson }}<tool|>{% endfor %}"
        "{% for m in messages %}{% set last = messages[loop.index0 - 1] if not loop.first else {} %}"
        "{% if m.role == 'tool' %}{% if last.tool_calls or last.role == 'tool' %}"
        '<|tool_response><|"|>{{ m.content }}<|"|><tool_response|>'
        "{% if last.tool_calls and last.content %}{{ last.content }}<turn|>\n{% endif %}{% endif %}"
        "{% else %}{% if last.role != 'tool' %}<|turn>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
        "{% if m.reasoning_content and m.tool_calls %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
        "{% endif %}{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
        '{% for k, v in c.function.arguments | items %}{{ k }}:<|"|>{{ v }}<|"|>{{ "," if not loop.last }}'
        "{% endfor %}}<tool_call|>{% else %}{{ m.content }}<turn|>\n{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n"
        "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
    ),
    # As GLM-4.7's: it opens the thinking, and the next role's token ends a turn.
    "glm": (
        "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|{{ m.role | replace('tool', 'observation') }}|>"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}"
        "</tool_call>{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}"
        "{% endif %}"
    ),
}


def _with_tokens(pre, control, defined=()):
    metadata, end = tiny.tokenizer_metadata(pre), CALL + len(control) + len(defined)
    kinds = [TokenType.CONTROL] * len(control) + [TokenType.USER_DEFINED] * len(defined)
    metadata["tokenizer.ggml.tokens"][CALL:end] = [*control, *defined]
    metadata["tokenizer.ggml.token_type"][CALL:end] = map(int, kinds)
    return metadata | {"tokenizer.ggml.eos_token_id": tiny.END_OF_TEXT}


def _barred(*names):
    return [f"<|{name}|>" for name in names]


OWN_VOCABULARIES = {
    "harmony": _with_tokens(
        "gpt-4o", _barred("start", "channel", "constrain", "message", "end", "return", "call")
    ),
    "gemma": vocabularies.gemma(),
    "glm": _with_tokens(
        "glm4",
        _barred("system", "user", "assistant", "observation"),
        [f"<{slash}{name}>" for name in ("tool_call", "arg_key", "arg_value") for slash in ("", "/")],
    ),
    "deepseek": _with_tokens(
        "deepseek-v3", [f"<\uff5c{name}\uff5c>" for name in ("User", "Assistant", "end▁of▁sentence")]
    ),
}
OWN_TOKENIZERS = {family: Tokenizer(metadata) for family, metadata in OWN_VOCABULARIES.items()}
QWEN = Tokenizer(
    _with_tokens(
        "qwen2", [], [f"<{slash}tool_{name}>" for name in ("call", "response") for slash in ("", "/")]
    )
)


def keys(family):
    if family in OWN_TEMPLATES:
        return OWN_VOCABULARIES[family] | {"tokenizer.chat_template": OWN_TEMPLATES[family]}
    metadata = tiny.tokenizer_metadata()
    metadata["tokenizer.ggml.tokens"][CALL : ROLE + 1] = _TAGS
    metadata["tokenizer.ggml.token_type"][CALL : ROLE + 1] = map(int, _TAGS.values())
    return metadata | {"tokenizer.chat_template": TEMPLATES[family]}


TOKENIZER = Tokenizer(keys("xml"))


def function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = function("weather", ["city"], city={"type": "string"}, days={"type": "integer"})


def saying(script):
    """A logits processor by which the model says `script(prompt)`, in ASCII, as far as it is allowed, and then ends."""

    def process(tokens, logits):
        turn = max(i for i, token in enumerate(tokens) if token in (tiny.IM_START, ROLE))
        prompt, so_far = TOKENIZER.decode(tokens[:turn]), TOKENIZER.decode(tokens[turn + 1 :])
        rest = f"assistant\n{script(prompt)}"[len(so_far) :]
        wanted = [*TOKENIZER.encode(rest), tiny.IM_END][0]
        return np.asarray(logits) + 1e4 * (np.arange(len(logits)) == wanted)

    return process
