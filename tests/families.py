"""Small templates of our own with the habits of each family's, and a vocabulary that has their tags."""

import numpy as np
from gguf import TokenType

from strata_jax import Tokenizer
from tests import tiny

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


def keys(family):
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
