"""Serve a model over HTTP, in OpenAI's and Anthropic's protocols."""

import contextlib
import gc
import os
import resource
import signal
import threading
from typing import Any

from strata_jax.api.options import Options
from strata_jax.api.runtime import start
from strata_jax.base.notices import say
from strata_jax.cli import flags
from strata_jax.server.settings import DEFAULTS, KEY_VARIABLE, ServerSettings

_OPEN_FILES = 10_240
_EXAMPLES = ["--config cpu.yaml", "-m model.gguf -c 32768 --host 0.0.0.0 --api-key SECRET"]


def _parser() -> flags.Parser:
    parser = flags.Parser("strata_jax.serve", __doc__, _EXAMPLES)
    parser.add_settings(ServerSettings, title="server")
    parser.add_settings(Options, only=DEFAULTS)
    parser.add_config()
    return parser


def _main(args: Any) -> None:
    config, defaults = flags.config_from(args), flags.given(args, Options)
    given = flags.given(args, ServerSettings)
    given.setdefault("api_key", os.environ.get(KEY_VARIABLE))
    settings = ServerSettings(**given)
    Options(**defaults)  # every mistake that can be is found before the model loads
    flags.require_extra("serve", "prometheus_client", "starlette", "uvicorn", user="the server")
    from strata_jax.server.listener import Listener

    # A usual shell allows 1,024 open files, which is fewer than the server's connections and grammars may take.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
    with Listener(settings) as listener:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        text, runtime = start(config)
        text.constraints.server.warm_up()  # or the first client with tools would wait for its tables
        listener.serve(text, runtime, defaults)
        gc.freeze()  # a full collection stops every stream, and would spend half a second on JAX's own objects
        with contextlib.suppress(KeyboardInterrupt):
            say(f"serving at {listener.url}")
            threading.Event().wait()
        say(f"stopping; answers under way have {settings.drain:g} s to finish, or until a second signal")
    runtime.close()


if __name__ == "__main__":
    flags.run(_main, _parser())
