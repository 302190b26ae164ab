"""Cards by name, for plans on a machine that does not have them."""

import re
from typing import Annotated, NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.base.settings import Size, between, parse

Bandwidth = Annotated[float, between(0.001, 1e6)]  # GB/s


class CardKind(NamedTuple):
    title: str
    memory: int
    bandwidth: float  # GB/s


# GiB and GB/s, as the makers state them.
_KINDS = {
    "p4": ("Tesla P4", 8, 192),
    "p40": ("Tesla P40", 24, 346),
    "p100": ("Tesla P100", 16, 732),
    "v100": ("Tesla V100", 16, 900),
    "t4": ("Tesla T4", 16, 320),
    "1070": ("GTX 1070", 8, 256),
    "1080": ("GTX 1080", 8, 320),
    "1080ti": ("GTX 1080 Ti", 11, 484),
    "2080ti": ("RTX 2080 Ti", 11, 616),
    "3060": ("RTX 3060", 12, 360),
    "3070": ("RTX 3070", 8, 448),
    "3080": ("RTX 3080", 10, 760),
    "3090": ("RTX 3090", 24, 936),
    "4060": ("RTX 4060", 8, 272),
    "4060ti": ("RTX 4060 Ti", 16, 288),
    "4070": ("RTX 4070", 12, 504),
    "4080": ("RTX 4080", 16, 717),
    "4080s": ("RTX 4080 Super", 16, 736),
    "4090": ("RTX 4090", 24, 1008),
    "5060ti": ("RTX 5060 Ti", 16, 448),
    "5070": ("RTX 5070", 12, 672),
    "5070ti": ("RTX 5070 Ti", 16, 896),
    "5080": ("RTX 5080", 16, 960),
    "5090": ("RTX 5090", 32, 1792),
    "a6000": ("RTX A6000", 48, 768),
    "l4": ("L4", 24, 300),
    "l40s": ("L40S", 48, 864),
    "a100": ("A100 SXM", 80, 2039),
    "h100": ("H100 SXM", 80, 3350),
}
KNOWN = {name: CardKind(title, gib << 30, gb_s) for name, (title, gib, gb_s) in _KINDS.items()}

_BRANDS = re.compile(r"nvidia|geforce|tesla|[gr]tx|[\s_-]")


def listed_card(name: str) -> CardKind | None:
    """By its short name or its full one, such as `NVIDIA GeForce RTX 4080 SUPER`."""
    return KNOWN.get(_BRANDS.sub("", name.lower()).replace("super", "s"))


def parse_card(text: str) -> CardKind:
    """A listed card, or any other as `20GiB@800`."""
    if "@" in text:
        memory, _, speed = text.partition("@")
        bandwidth = parse("a card's bandwidth in GB/s", Bandwidth, speed.lower().strip().removesuffix("gb/s"))
        return CardKind("card", parse("a card's memory", Size, memory), bandwidth)
    if card := listed_card(text):
        return card
    raise StrataError(
        f"unknown card {brief(text)}; use one of {', '.join(KNOWN)}, or give its memory and GB/s, as in 20GiB@800"
    )
