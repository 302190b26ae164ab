"""A tiny tokenizer: the bytes, a few merges, and Qwen's special tokens."""

from typing import Any

from gguf import TokenType

from strata_jax.text.tokenizer import BYTES

SIZE = 320  # with padding
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "1 2", "12 3", "' s", "Ġ Ġ", "Ċ Ċ", "e Ì", "Ġ 1", ". Ċ"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|bos|>", "<|turn|>"]
TOKENS = [
    *sorted(BYTES, key=BYTES.__getitem__),
    *(merge.replace(" ", "") for merge in MERGES),
    *CONTROL,
    "<think>",
    "</think>",
]
END_OF_TEXT, IM_START, IM_END, BOS, TURN, THINK, END_THINK = range(len(TOKENS) - 7, len(TOKENS))
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def tokenizer_metadata(pre: str = "qwen2", size: int = SIZE) -> dict[str, Any]:
    """The tokenizer's GGUF keys, with unused tokens up to `size`."""
    kinds = [TokenType.NORMAL] * END_OF_TEXT + [TokenType.CONTROL] * len(CONTROL)
    kinds += [TokenType.USER_DEFINED] * 2 + [TokenType.UNUSED] * (size - len(TOKENS))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": TOKENS + [f"[PAD{i}]" for i in range(len(TOKENS), size)],
        "tokenizer.ggml.token_type": [kind.value for kind in kinds],
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": IM_END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": TEMPLATE,
    }
