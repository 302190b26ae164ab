"""A command that prints one table for each chosen section."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

import strata_jax
from bench import measure
from strata_jax.api import cli
from strata_jax.base.errors import unknown

Table = Iterator[Sequence[object]]


def run_sections(
    name: str, description: str | None, functions: Sequence[Callable[[str, int], Table]]
) -> None:
    """Each function takes a model and a count of repeats, and yields a header and then rows."""
    sections = {function.__name__: function for function in functions}

    def main(args: Any) -> None:
        jax.config.update("jax_num_cpu_devices", 3)
        for section in args.sections or sections:
            if section not in sections:
                raise unknown("section", section, sections)
            header, *rows = sections[section](args.model, args.repeats)
            print(measure.markdown(list(map(str, header)), rows), end="\n\n", flush=True)

    parser = cli.Parser(name, description)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(sections)}")
    parser.add_argument("--model", default=strata_jax.Config.model)
    parser.add_argument("--repeats", type=int, default=3)
    cli.run(main, parser)
