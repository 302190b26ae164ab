"""The public name of each weight. Users' programs hold these, so a field that is renamed needs a rule here."""

import functools
import re

import jax

# In order, on the path within the model.
_RULES = [
    (r"\.(weight|affines?|network|resident|intake|connection)\b", ""),
    (r"ffn\.mixture\.", "ffn."),
    (r"ffn\.router\.bias", "ffn.router.balance"),
    (r"\.after$", ".after_norm"),
    (r"\.query\.", ".q_"),
]
# The members of a list, by the end of its path.
_MEMBERS = {
    r"(?<=\.mixer\.)qkv": ("q", "k", "v"),
    r"(?<=\.mixer\.)norms": ("q_norm", "k_norm"),
    r"(?<=\.mixer\.)projections": ("qkv", "gate", "beta", "alpha"),
    r"(?<=\.mixer\.)inward": ("q", "kv"),
    r"(?<=indexer\.)projections": ("q", "k"),
    r"(?<=ple\.)projections": ("key", "value"),
    r"(?<=\.)inward": ("down", "inject"),
    r"(?<=ffn\.)gates": ("router", "shared_gate"),
    r"dense_norms": ("dense.norm", "dense.after_norm"),
    r"mixture_norms": ("experts.norm", "experts.after_norm"),
}


def _member(names: tuple[str, ...], match: re.Match[str]) -> str:
    return names[int(match["index"])]


def name_of(path: jax.tree_util.KeyPath) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    for pattern, replacement in _RULES:
        name = re.sub(pattern, replacement, name)
    for pattern, names in _MEMBERS.items():
        name = re.sub(rf"{pattern}\.(?P<index>\d)", functools.partial(_member, names), name)
    return name
