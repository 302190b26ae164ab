"""What the commands share: settings from their flags, and errors as one line."""

import dataclasses
import importlib.util
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from absl import app, flags, logging

from strata_jax.api.parser import Parser
from strata_jax.base.config import Config, as_config
from strata_jax.base.errors import StrataError, for_stream
from strata_jax.base.notes import say, show_traceback

_BY_SIGNAL = 128  # what a shell adds to the number of the signal that ended a command


def given(args: Any, settings: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(settings))
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def config_from(args: Any) -> Config:
    return as_config(args.config).replace(**given(args, Config))


def require_extra(extra: str, *modules: str, user: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise StrataError(f'{user} needs the extra {extra} (in a clone, pip install -e ".[{extra}]")')


class _LogFormat(logging.PythonFormatter):
    """A library's log may quote a file's or a client's text."""

    def format(self, record: Any) -> str:
        return for_stream(super().format(record), sys.stderr)


def run(main: Callable[[Any], int | None], parser: Parser) -> None:
    def start(args: Any) -> int | None:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # absl would print every library's INFO lines
        status = main(args)
        print(end="", flush=True)  # so that a full disk shows here, and not at exit
        return status

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not end an answer half-way
    logging.get_absl_handler().setFormatter(_LogFormat())
    sys.excepthook = lambda _kind, error, _traceback: show_traceback(error)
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
