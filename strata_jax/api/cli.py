"""What the commands share: flags made from the settings, and errors as one line."""

import argparse
import dataclasses
import io
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from absl import app, flags, logging
from absl.flags import argparse_flags

from strata_jax.base.config import Config, as_config
from strata_jax.base.errors import StrataError, unknown
from strata_jax.base.notes import say
from strata_jax.base.settings import Boolean, MaybeBoolean, parse

_BY_SIGNAL = 128  # what a shell adds to the number of the signal that ended a command


class Parser(argparse_flags.ArgumentParser):
    """absl's argparse front end: unlike its global flags, it lets the commands be imported side by side."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(prog=f"python -m {name}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        if (extra := message.removeprefix("unrecognized arguments: ")) != message:
            if extra.startswith("-"):
                raise unknown("flag", extra.split()[0].partition("=")[0], self._option_string_actions)
            message = f"unexpected argument {extra!r:.60}; put quotes round a value that has spaces"
        raise StrataError(message)

    def add_switch(self, name: str, help: str) -> None:
        """`--name`, `--noname`, or `--name` with true or false."""
        self.add_argument(f"--{name}", nargs="?", const=True, type=_switch, metavar="BOOL", help=help)
        self.add_argument(f"--no{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS)

    def add_settings(self, settings: Any, only: Mapping[str, str] | None = None) -> None:
        """A flag for each field of a dataclass that was made with `key`. The others are for Python only.

        `only` has the fields that are wanted, each with the default to show.
        """
        for field in dataclasses.fields(settings):
            if "help" not in field.metadata or (only and field.name not in only):
                continue
            default = only[field.name] if only else "none" if field.default in (None, ()) else field.default
            help = f"{field.metadata['help']} (default: {default})"
            if field.type in (Boolean, MaybeBoolean):
                self.add_switch(field.name, help)
            else:
                action = "append" if field.default == () else "store"
                self.add_argument(f"--{field.name}", action=action, metavar="X", help=help)

    def add_config(self) -> None:
        self.add_argument(
            "--config", metavar="FILE", help="a YAML file, or the name of a shipped one; flags override it"
        )
        self.add_settings(Config)


def _switch(text: str) -> bool:
    try:
        return parse("a switch", Boolean, text)
    except StrataError:
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}") from None


def given(args: Any, settings: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(settings))
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def config_from(args: Any) -> Config:
    return as_config(args.config).replace(**given(args, Config))


def run(main: Callable[[Any], int | None], parser: Parser) -> None:
    def start(args: Any) -> int | None:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # absl would print every library's INFO lines
        status = main(args)
        print(end="", flush=True)  # so that a full disk shows here, and not at exit
        return status

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not end an answer half-way
    try:
        app.run(start, flags_parser=lambda argv: parser.parse_args(argv[1:]))
    except StrataError as error:
        say(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(_BY_SIGNAL + signal.SIGINT)
    except BrokenPipeError:  # the reader has gone, as `head` does
        _drop_output()
        sys.exit(_BY_SIGNAL + signal.SIGPIPE)
    except OSError as error:  # our own files report their errors, so one with no name is a standard stream's
        _drop_output()
        say(f"error: cannot use {error.filename or 'standard input or output'}: {error.strerror or error}")
        sys.exit(1)


def _drop_output() -> None:
    """Python would try again at exit to write what is left, and report that too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
