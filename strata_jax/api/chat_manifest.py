"""What a saved conversation's manifest holds, and how its fields must fit together."""

import itertools
from typing import Annotated, Any, Generic, Literal, Self

import pydantic
from pydantic import Field, Strict

from strata_jax.api.fingerprint import Fingerprint
from strata_jax.base.stored import Count, Item, Items, StoredModel

_Span = Annotated[tuple[Count, Count], Strict(False)]
_Shape = Annotated[list[Annotated[Count, Field(le=1 << 19)]], Field(max_length=4)]
_Empty = Annotated[tuple[_Shape, Literal["int8", "float16", "float32"]], Strict(False)]


def _whole_message(message: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise ValueError("a message lacks its role or its content")
    return message


_Message = Annotated[dict[str, Any], pydantic.AfterValidator(_whole_message)]


class StoredEdit(StoredModel, Generic[Item]):
    """The first `kept` items are those of the turn before."""

    kept: Count
    added: Items[Item]


class StoredTurn(StoredModel):
    messages: StoredEdit[_Message]
    tokens: StoredEdit[Count]
    decoded: StoredEdit[_Span]
    snapshots: Items[Count]


class StoredArrays(StoredModel):
    filled: Count
    empty: dict[str, _Empty]  # Orbax refuses empty arrays, so their shapes and types are listed

    @pydantic.model_validator(mode="after")
    def _are_empty(self) -> Self:
        if any(0 not in shape for shape, _ in self.empty.values()):
            raise ValueError("an array that is listed as empty is not")
        return self


class ChatManifest(StoredModel):
    fingerprint: Fingerprint
    options: dict[str, Any]
    turns: Annotated[Items[StoredTurn], Field(min_length=1)]
    snapshots: Items[Count]  # their lengths; each goes on from the one before
    arrays: StoredArrays
    state: Annotated[str, Field(pattern=r"^state-[0-9a-f]{16}$")] | None

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        if any(a >= b for a, b in itertools.pairwise([0, *self.snapshots])):
            raise ValueError("a snapshot is no longer than the one before it")
        if any(i >= len(self.snapshots) for turn in self.turns for i in turn.snapshots):
            raise ValueError("a turn has a snapshot that is not listed")
        messages = tokens = 0
        spans: list[tuple[int, int]] = []
        for number, turn in enumerate(self.turns):
            if turn.messages.kept > messages or turn.tokens.kept > tokens or turn.decoded.kept > len(spans):
                raise ValueError(f"turn {number} keeps more than the turn before it has")
            messages = turn.messages.kept + len(turn.messages.added)
            tokens = turn.tokens.kept + len(turn.tokens.added)
            spans[turn.decoded.kept :] = turn.decoded.added
            edges = [*itertools.chain(*spans[max(0, turn.decoded.kept - 1) :]), tokens]
            if edges != sorted(edges):
                raise ValueError(f"the decoded spans of turn {number} are out of order, or pass its tokens")
        return self


class EarlierTurn(StoredModel):
    messages: Items[_Message]


class EarlierManifest(StoredModel):
    """What is read of versions 1 and 2. They do not say how their state was computed, so it is never used."""

    options: dict[str, Any]
    turns: Annotated[Items[EarlierTurn], Field(min_length=1)]
