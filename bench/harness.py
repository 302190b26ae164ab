"""A command that prints one table for each chosen section."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

import strata_jax
from bench import measure
from strata_jax.base.errors import StrataError, unknown
from strata_jax.cli import flags

Table = Iterator[Sequence[object]]


def show(table: Table) -> None:
    header, *rows = table
    print(measure.markdown(list(map(str, header)), rows), end="\n\n", flush=True)


def run_sections(
    name: str,
    description: str | None,
    functions: Sequence[Callable[[str, int], Table]],
    with_mtp: Sequence[Callable[..., Table]] = (),
) -> None:
    """Each function takes a model and a count of repeats, and yields a header and then rows.

    Those `with_mtp` also take the file that `--mtp` names, and are then the default.
    """
    plain = {function.__name__: function for function in functions}
    headed = {function.__name__: function for function in with_mtp}

    def main(args: Any) -> None:
        jax.config.update("jax_num_cpu_devices", 3)
        sections: dict[str, Any] = plain | {n: functools.partial(f, mtp=args.mtp) for n, f in headed.items()}
        chosen = args.sections or list(headed if with_mtp and args.mtp else plain)
        for section in chosen:
            if section not in sections:
                raise unknown("section", section, sections)
            if with_mtp and (section in headed) != bool(args.mtp):
                raise StrataError(f"the section {section} {'takes no' if args.mtp else 'needs'} --mtp")
        for section in chosen:
            show(sections[section](args.model, args.repeats))

    parser = flags.Parser(name, description)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(plain)}")
    if with_mtp:
        parser.add_argument("--mtp", help=f"a draft head, for the sections {', '.join(headed)}")
    parser.add_argument("--model", default=strata_jax.Config.model)
    parser.add_argument("--repeats", type=int, default=3)
    flags.run(main, parser)
