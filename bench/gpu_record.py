"""The record of one `bench.gpu_check`, as `docs/benchmarks.md` describes it."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

import jax

from bench.study import machine, worker
from bench.study.redact import Redactor
from strata_jax.base.writing import write_text

_HEADER = {"format": "strata-jax gpu check", "version": 1, "weights": "random"}


class Record:
    """Written whole after each addition, so that a crash in a kernel loses nothing. It names no folder or host."""

    def __init__(self, path: str, *, toy: bool) -> None:
        self._path, self._redactor = path, Redactor([f"{tempfile.gettempdir()}/model"])
        self._tables: list[dict[str, Any]] = []
        self._runs: list[dict[str, Any]] = []
        self._fields: dict[str, Any] = dict(_HEADER)
        self.update(
            toy=toy,
            passed=None,
            build=worker.build(),
            hardware=machine.hardware() | {"device": jax.devices()[0].device_kind},
        )

    def update(self, **fields: Any) -> None:
        self._fields |= fields
        whole = self._fields | {"tables": self._tables, "engine": self._runs}
        write_text(self._path, json.dumps(self._redactor.data(whole), indent=1) + "\n")

    def add_table(self, header: Sequence[str]) -> None:
        self._tables.append({"header": list(header), "rows": []})

    def add_row(self, row: Sequence[object]) -> None:
        """To the last table. A cell may quote an error, in which anything can turn up."""
        self._tables[-1]["rows"].append([self._redactor.text(str(cell)) for cell in row])
        self.update()

    def add_run(self, run: dict[str, Any]) -> None:
        self._runs.append({key: value for key, value in run.items() if value is not None})
        self.update()
