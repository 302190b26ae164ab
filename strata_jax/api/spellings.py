"""Rewriting a command line so that argparse sees one spelling of each flag, with its value attached.

Given short flags of its own, argparse would read `-ngl` as `-n gl`, and the prompt "-more text" as `-m`.
"""

import argparse
import collections
import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from strata_jax.api.llama_flags import ADVICE, ALIASES, Alias
from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.base.settings import is_truth_value

_END_OF_FLAGS = "--"
_WITH_DIGITS = re.compile(r"(-[a-z])(\d+)")  # -n32
_WITH_ANY_VALUE = re.compile(r"(--?[a-z][\w-]*)(?:=(.*))?", re.IGNORECASE | re.DOTALL)  # --top-k, --top-k=5
_MODEL = re.compile(r"hf://\S+|\S+\.gguf", re.IGNORECASE)
_LONGEST_SHORT = len("-xyz")  # of llama.cpp's short flags, which are near to any word
_NEAR = 0.8  # by difflib's default, unrelated flags are near


class _Flag(NamedTuple):
    name: str
    value: str | None


def _as_flag(word: str) -> _Flag | None:
    match = _WITH_DIGITS.fullmatch(word) or _WITH_ANY_VALUE.fullmatch(word)
    return _Flag(*match.groups()) if match else None


def _key(name: str) -> str:
    """`--no-pipeline` and `--nopipeline` have the same one, as do `--max-tokens` and `--max_tokens`."""
    return "--" + re.sub("[-_]", "", name.lower()) if name.startswith("--") else name


class Spellings:
    def __init__(self, command: str, actions: Sequence[argparse.Action]) -> None:
        self._command = command
        self._actions = {name: action for action in actions for name in action.option_strings}
        own = {_key(name): Alias(name) for name in self._actions}
        borrowed = {
            _key(name): alias._replace(flag=own[_key(alias.flag)].flag)
            for name, alias in ALIASES.items()
            if _key(alias.flag) in own
        }
        self._meanings = borrowed | own

    def respell(self, words: Sequence[str]) -> list[str]:
        done, rest = [], collections.deque(words)
        while rest and rest[0] != _END_OF_FLAGS:
            word = rest.popleft()
            flag = _as_flag(word)
            if flag and _key(flag.name) in self._meanings:
                done.append(self._with_value(flag, rest))
            elif flag and not word.startswith("--"):  # absl's --undefok may yet excuse a long one
                raise self.unexpected(word)
            else:
                done.append(word)
        return [*done, *rest]

    def _with_value(self, flag: _Flag, rest: collections.deque[str]) -> str:
        """It takes the next word from `rest`, if that is its value."""
        name, translate = self._meanings[_key(flag.name)]
        value, action = flag.value, self._actions[name]
        if value is None and action.const is True and action.nargs == argparse.OPTIONAL:
            # A prompt may follow a switch.
            value = rest.popleft() if rest and is_truth_value(rest[0]) else "true"
        elif value is None and action.nargs is None and rest and _is_value(rest[0]):
            value = rest.popleft()
        return name if value is None else f"{name}={translate(value)}"

    def unexpected(self, words: str) -> StrataError:
        """For what is left of a command line that no flag takes."""
        first = words.partition(" ")[0]
        refuse_model(first)
        if not (flag := _as_flag(first)):
            return StrataError(
                f"unexpected argument {brief(words)}; put quotes round a value that has spaces"
            )
        for name, advice in ADVICE.items():
            if _key(name) == _key(flag.name):
                return StrataError(f"{flag.name} is llama.cpp's flag; here, {advice}")
        nearest = self._nearest(flag.name)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"see {self._command} --help"
        return StrataError(f"unknown flag {brief(flag.name)}; {hint}")

    def _nearest(self, name: str) -> list[str]:
        """Of the flags that the help shows, and so none of absl's."""
        if len(name) <= _LONGEST_SHORT:
            return []
        shown = [flag for flag, action in self._actions.items() if action.help != argparse.SUPPRESS]
        long = "--" + name.lstrip("-").lower().replace("_", "-")
        begun = [flag for flag in shown if flag.startswith(long)]
        return begun or difflib.get_close_matches(long, shown, cutoff=_NEAR)


def refuse_model(word: str) -> None:
    """Other programs take their model as a plain argument. Taken as a prompt, it would fetch the default one."""
    if _MODEL.fullmatch(word) and not _as_flag(word):
        raise StrataError(f"{brief(word)} looks like a model; put -m before it")


def _is_value(word: str) -> bool:
    return word != _END_OF_FLAGS and not _as_flag(word)
