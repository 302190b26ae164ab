"""The tokens that end an answer. Files often name only one of them, so the others are known by their spelling."""

from strata_jax.text.vocabulary import GEMMA, Vocabulary

_USUAL = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
# By pre-tokenizer, since other families have some of these spellings for tokens that end nothing.
_OF_FAMILIES = {
    GEMMA: {"<eos>", "<turn|>", "<|tool_response>"},
    "glm4": {"<|user|>", "<|observation|>"},
    "deepseek-v3": {"<\uff5cend\u2581of\u2581sentence\uff5c>"},
}
# Where these end a turn, as in gpt-oss, `<|end|>` ends only one of its messages.
_OF_HARMONY = {"<|return|>", "<|call|>"}
_MESSAGE_END = "<|end|>"


def stop_ids(vocabulary: Vocabulary) -> frozenset[int]:
    is_harmony = vocabulary.control >= _OF_HARMONY
    names = _USUAL | _OF_FAMILIES.get(vocabulary.pre, set())
    if is_harmony:
        names |= _OF_HARMONY
    spelled = (vocabulary.special[text] for text in names & vocabulary.control)
    ids = {vocabulary.eos_id, vocabulary.eot_id, vocabulary.eom_id, *spelled}
    if is_harmony:
        ids.discard(vocabulary.special.get(_MESSAGE_END))
    return frozenset(i for i in ids if i is not None)


def message_end_ids(vocabulary: Vocabulary) -> frozenset[int]:
    """Those that end a message of a prompt."""
    if _MESSAGE_END in vocabulary.control:
        return stop_ids(vocabulary) | {vocabulary.special[_MESSAGE_END]}
    return stop_ids(vocabulary)
