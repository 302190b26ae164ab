"""What a saved conversation's manifest holds, and how its fields must fit together."""

import itertools
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, Strict

from strata_jax.api.chat_folder import FIRST_STATE
from strata_jax.base.stored import Count, Fields, Items

_Span = Annotated[tuple[Count, Count], Strict(False)]
_Shape = Annotated[list[Annotated[Count, Field(le=1 << 19)]], Field(max_length=4)]
_Empty = Annotated[tuple[_Shape, Literal["int8", "float16", "float32"]], Strict(False)]


class StoredTurn(Fields):
    messages: Items[dict[str, Any]]
    tokens: Items[Count]
    decoded: Items[_Span] = Field(default_factory=list)  # the first release wrote none
    snapshots: Items[Count]

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not all(
            isinstance(message.get(key), str) for message in self.messages for key in ("role", "content")
        ):
            raise ValueError("a message lacks its role or its content")
        edges = [*itertools.chain(*self.decoded), len(self.tokens)]
        if edges != sorted(edges):
            raise ValueError("its decoded spans are out of order, or pass its tokens")
        return self


class StoredSnapshot(Fields):
    parent: Count | None
    since: Count
    length: Count


class StoredArrays(Fields):
    filled: Count
    empty: dict[str, _Empty]  # Orbax refuses empty arrays, so their shapes and types are listed

    @pydantic.model_validator(mode="after")
    def _are_empty(self) -> Self:
        if any(0 not in shape for shape, _ in self.empty.values()):
            raise ValueError("an array that is listed as empty is not")
        return self


class Manifest(Fields):
    version: int
    model: str
    kv: Literal["int8", "f16", "f32"]
    options: dict[str, Any]
    turns: Annotated[Items[StoredTurn], Field(min_length=1)]
    snapshots: Items[StoredSnapshot]
    arrays: StoredArrays
    state: Annotated[str, Field(pattern=r"^state(-[0-9a-f]{16})?$")] | None = FIRST_STATE

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        for i, snapshot in enumerate(self.snapshots):
            if snapshot.parent is not None and snapshot.parent >= i:
                raise ValueError(f"snapshot {i} does not come after its parent")
            given = 0 if snapshot.parent is None else self.snapshots[snapshot.parent].length
            if snapshot.since > min(given, snapshot.length):
                raise ValueError(f"snapshot {i} starts at {snapshot.since}, past its parent's end or its own")
        if any(i >= len(self.snapshots) for turn in self.turns for i in turn.snapshots):
            raise ValueError("a turn has a snapshot that is not listed")
        return self
