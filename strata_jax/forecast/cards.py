"""Cards by name, for plans on a machine that does not have them."""

import re
from typing import Annotated, NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.base.settings import Size, between, parse

Bandwidth = Annotated[float, between(0.001, 1e6)]  # GB/s
_LEAST_MEMORY = 70 << 20  # less would leave a budget that is rounded down to nothing


class CardKind(NamedTuple):
    title: str
    memory: int  # that CUDA has to give; 0 if it is not known
    bandwidth: float  # GB/s
    capability: str = ""  # as JAX gives it; empty if it is not known


# MiB, GB/s and compute capability. The memory is the total that CUDA reports on Linux, with ECC as the card is
# shipped: the driver and ECC take up to 9% of what the maker states.
# The 3080's and 4080's are inferred from like cards.
_KINDS = {
    "p4": ("Tesla P4", 7611, 192, "6.1"),
    "p40": ("Tesla P40", 22905, 346, "6.1"),
    "p100": ("Tesla P100", 16276, 732, "6.0"),
    "v100": ("Tesla V100", 16130, 900, "7.0"),
    "t4": ("Tesla T4", 14912, 320, "7.5"),
    "1070": ("GTX 1070", 8111, 256, "6.1"),
    "1080": ("GTX 1080", 8098, 320, "6.1"),
    "1080ti": ("GTX 1080 Ti", 11169, 484, "6.1"),
    "2080ti": ("RTX 2080 Ti", 10825, 616, "7.5"),
    "3060": ("RTX 3060", 11906, 360, "8.6"),
    "3070": ("RTX 3070", 7819, 448, "8.6"),
    "3080": ("RTX 3080", 9860, 760, "8.6"),
    "3090": ("RTX 3090", 24121, 936, "8.6"),
    "4060": ("RTX 4060", 7782, 272, "8.9"),
    "4060ti": ("RTX 4060 Ti", 15944, 288, "8.9"),
    "4070": ("RTX 4070", 11866, 504, "8.9"),
    "4080": ("RTX 4080", 15937, 717, "8.9"),
    "4080s": ("RTX 4080 Super", 15937, 736, "8.9"),
    "4090": ("RTX 4090", 24080, 1008, "8.9"),
    "5060ti": ("RTX 5060 Ti", 15825, 448, "12.0"),
    "5070": ("RTX 5070", 11765, 672, "12.0"),
    "5070ti": ("RTX 5070 Ti", 15808, 896, "12.0"),
    "5080": ("RTX 5080", 15801, 960, "12.0"),
    "5090": ("RTX 5090", 32109, 1792, "12.0"),
    "a6000": ("RTX A6000", 48539, 768, "8.6"),
    "l4": ("L4", 22565, 300, "8.9"),
    "l40s": ("L40S", 45467, 864, "8.9"),
    "a100": ("A100 SXM", 81151, 2039, "8.0"),
    "h100": ("H100 SXM", 81081, 3350, "9.0"),
}
KNOWN = {name: CardKind(title, mib << 20, gb_s, sm) for name, (title, mib, gb_s, sm) in _KINDS.items()}

_BRANDS = re.compile(r"nvidia|geforce|tesla|[gr]tx|[\s_-]")


def listed_card(name: str) -> CardKind | None:
    """By its short name or its full one, such as `NVIDIA GeForce RTX 4080 SUPER`."""
    return KNOWN.get(_BRANDS.sub("", name.lower()).replace("super", "s"))


def parse_card(text: str) -> CardKind:
    """A listed card, or any other as `20GiB@800`."""
    if "@" in text:
        memory, _, speed = text.partition("@")
        bandwidth = parse("a card's bandwidth in GB/s", Bandwidth, speed.lower().strip().removesuffix("gb/s"))
        size = parse("a card's memory", Size, memory)
        if size < _LEAST_MEMORY:
            raise StrataError(f"a card of {size:,} bytes is too small to plan for")
        return CardKind("card", size, bandwidth)
    if card := listed_card(text):
        return card
    raise StrataError(
        f"unknown card {brief(text)}; use one of {', '.join(KNOWN)}, or give its memory and GB/s, as in 20GiB@800"
    )
