"""Say whether a model will run here, and how fast at best. Only its headers are read; no weights are downloaded.

With --cards or --device_memory, the plan is for those cards, whether or not this machine has them.
"""

import functools
import json
import sys
from typing import Any

from strata_jax import Config, StrataError
from strata_jax.base import machine
from strata_jax.base.errors import for_stream
from strata_jax.base.settings import Size, Some, parse
from strata_jax.cli import flags
from strata_jax.config import device_count
from strata_jax.planning import hardware, report
from strata_jax.planning.devices import HOST_GB_S
from strata_jax.planning.forecast import FindHardware, forecast
from strata_jax.planning.hardware import Bandwidth

_DISK_GB_S = 2.0  # an NVMe drive
_EXAMPLES = [
    "-m model.gguf",
    "-hf org/repo:Q4_K_M --config p4x3.yaml",
    "--cards 3090,3060 --ram 64GiB -c 32768",
]


def _parser() -> flags.Parser:
    parser = flags.Parser("strata_jax.plan", __doc__, _EXAMPLES)
    parser.add_switch("json", "print JSON instead of text")
    parser.add_argument("--cards", metavar="p4,p4,p4", help="cards to plan for: names, or as in 20GiB@800")
    parser.add_argument("--bandwidth", metavar="192,936", help="GB/s of each absent card")
    parser.add_argument("--ram", metavar="SIZE", help="free RAM to plan for (default: this machine's)")
    parser.add_argument(
        "--ram_bandwidth", metavar="X", default=HOST_GB_S, help=f"GB/s of RAM (default: {HOST_GB_S:g})"
    )
    parser.add_argument(
        "--disk_bandwidth",
        metavar="X",
        default=_DISK_GB_S,
        help=f"GB/s of the disk (default: {_DISK_GB_S:g})",
    )
    parser.add_config()
    return parser


def _config(args: Any) -> Config:
    """Read the config from the flags. --cards sets the number of devices, unless another flag does."""
    config = flags.config_from(args)
    if args.cards and config.cards and not (args.devices or args.split):
        count = len(config.cards)
        return config if device_count(config) == count else config.replace(devices=count)
    return config


def _hardware(args: Any, config: Config) -> FindHardware:
    if hardware.is_for_absent_cards(config, named=bool(args.cards)):
        speeds = parse("bandwidth", Some[Bandwidth], args.bandwidth) if args.bandwidth else ()
        return functools.partial(hardware.absent, bandwidths=speeds, named=bool(args.cards))
    if args.bandwidth:
        raise StrataError("--bandwidth describes absent cards, so it needs --cards or --device_memory")
    return hardware.present


def _host(args: Any) -> hardware.Host:
    return hardware.Host(
        free_ram=parse("ram", Size, args.ram) if args.ram else machine.available_memory(),
        ram_bandwidth=parse("ram_bandwidth", Bandwidth, args.ram_bandwidth),
        disk_bandwidth=parse("disk_bandwidth", Bandwidth, args.disk_bandwidth),
        cores=machine.usable_cores(),
    )


def _main(args: Any) -> int:
    config = _config(args)
    answer = forecast(config, _hardware(args, config), _host(args))
    print(json.dumps(report.as_dict(answer)) if args.json else for_stream(report.as_text(answer), sys.stdout))
    return 0 if answer.runs else 1


if __name__ == "__main__":
    flags.run(_main, _parser())
