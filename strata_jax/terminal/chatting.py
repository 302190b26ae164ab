"""The command `chat`, with a person at a terminal or with a pipe."""

import itertools
from typing import Any

from strata_jax.engine import Engine
from strata_jax.terminal import flags, reading
from strata_jax.terminal.editor import open_editor
from strata_jax.terminal.session import Session
from strata_jax.terminal.showing import Screen


def converse(args: Any) -> None:
    config, options = flags.checked_settings(args)
    first = reading.given_text(args)
    if reading.is_typed():
        with open_editor() as editor, Engine(config) as engine:
            Session(engine, editor, Screen.of(args, can_set=True), args.system, options).run(first)
        return
    with Engine(config) as engine:
        chat, screen = engine.chat(args.system, **options), Screen.of(args)
        for line in itertools.chain([first] if first else [], reading.piped_lines()):
            screen.show(chat.stream(line))
