"""The property that only a chat template makes special tokens."""

import hypothesis
import hypothesis.strategies as st


def _pieces(tokenizer):
    """Every special token, its two halves and its bare name, and what could confuse the marks."""
    tags = [tokenizer.decode([token]) for token in tokenizer.vocabulary.special_ids]
    halves = [
        half for tag in tags for half in (tag[: len(tag) // 2], tag[len(tag) // 2 :], tag[:-1], tag[1:])
    ]
    return tags, [*halves, *(tag.strip("</>") for tag in tags), "<", ">", " ", "\n", "\\ufdd0", "\ufdd0", "a"]


def _conversation(template, text, key):
    """It has the two wherever a user can write. An assistant's own text does not begin with them."""
    said = [{"role": "system", "content": text}, {"role": "user", "content": [key, text]}]
    end = [{"role": "assistant", "content": f"a{text}"}, {"role": "user", "content": text}]
    if template.dialect.syntax is None:
        return [*said, *end], {}
    schema = {"type": "object", "properties": {key: {"type": "string", "description": text, key: text}}}
    tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": schema}}
    call = {"id": "1", "name": "f", "arguments": {key: text}}
    calling = {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": text}
    return [*said, calling, result, *end], {"tools": [tool], "preserve_thinking": True}


def check_any_text_stays_text(template, tokenizer):
    def specials(text, key):
        ids = template.encode(*_conversation(template, text, key))
        assert text.strip() in tokenizer.decode(ids)
        return [token for token in ids if token in wanted]

    tags, others = _pieces(tokenizer)
    wanted = set(tokenizer.vocabulary.special_ids)
    texts = st.lists(st.sampled_from(tags) | st.sampled_from(others), min_size=1, max_size=3).map("".join)
    plain = specials("x", "y")

    @hypothesis.settings(max_examples=20)
    @hypothesis.given(text=texts.filter(str.strip), key=texts)
    @hypothesis.example(text="".join(tags), key="think")
    @hypothesis.example(text="a", key="$tool-call")
    def holds(text, key):
        assert specials(text, key) == plain

    holds()
