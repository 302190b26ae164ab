"""What is still to be downloaded or imported, against what each disk has free."""

import collections
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from strata_jax.weights.found import DiskNeed
from strata_jax.weights.room import free_bytes


class Disk(NamedTuple):
    folder: Path  # the first that is written to, of those on it
    to_download: int
    to_import: int
    free: int | None  # some network file systems do not say

    @property
    def needed(self) -> int:
        return self.to_download + self.to_import

    @property
    def short(self) -> int:
        return 0 if self.free is None else max(0, self.needed - self.free)


def disks(needs: Iterable[DiskNeed]) -> list[Disk]:
    by_device = collections.defaultdict(list)
    for need in needs:
        by_device[_existing(need.folder).stat().st_dev].append(need)
    return [_disk(own) for own in by_device.values()]


def _existing(folder: Path) -> Path:
    whole = folder.absolute()
    return next(filter(os.path.exists, [whole, *whole.parents]))


def _disk(needs: list[DiskNeed]) -> Disk:
    return Disk(
        needs[0].folder,
        to_download=sum(need.size for need in needs if need.purpose == "download"),
        to_import=sum(need.size for need in needs if need.purpose == "import"),
        free=free_bytes(_existing(needs[0].folder)),
    )
