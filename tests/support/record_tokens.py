"""Store how llama.cpp tokenizes: `python -m tests.support.record_tokens`, with llama-cpp-python."""

import json
import tempfile
from pathlib import Path

import llama_cpp

from strata_jax import Tokenizer
from strata_jax.text.vocabulary import PATTERNS
from tests.support import tiny, vocabularies

DATA = Path(__file__).parents[1] / "data"
CUTTERS = ("gpt-4o", "glm4", "deepseek-v3")


def ids_of(keys, texts):
    with tempfile.TemporaryDirectory() as folder:
        path = tiny.build(Path(folder) / "vocabulary.gguf", "llama", keys)
        model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        return [model.tokenize(text.encode(), add_bos=False, special=True) for text in texts]


def piece_lengths(pre, texts):
    """Of each text, in characters."""
    keys = vocabularies.revealing(pre, texts)
    tokenizer = Tokenizer(keys)
    return [[len(tokenizer.decode([token])) for token in ids] for ids in ids_of(keys, texts)]


def main():
    ids = {pre: ids_of(vocabularies.with_an_unmerged_word(pre), tiny.TEXTS) for pre in PATTERNS}
    ids["gemma4"] = ids_of(vocabularies.gemma(), vocabularies.GEMMA_TEXTS)
    pieces = {pre: piece_lengths(pre, vocabularies.TEXTS) for pre in CUTTERS}
    (DATA / "token_ids.json").write_text(json.dumps(ids) + "\n")
    (DATA / "piece_lengths.json").write_text(json.dumps(pieces, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
