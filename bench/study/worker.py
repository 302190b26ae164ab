"""One engine start. It uses only the public API, so that any checkout's interpreter can run this file.

The first JSON line on standard input loads the engine, and each later one is a request. Each gets a reply.
"""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import strata_jax

_NOT_KEPT = ("text", "requested", "effective")  # of a result: its ids and its start say the same


def _installed(name: str) -> importlib.metadata.Distribution | None:
    """A clone also runs without being installed."""
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _commit() -> str | None:
    def git(*args: str) -> str:
        folder = Path(strata_jax.__file__).parent
        output = subprocess.check_output(["git", *args], cwd=folder, text=True, stderr=subprocess.DEVNULL)
        return output.strip()

    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # not a copy installed inside some other repository
        return git("rev-parse", "HEAD") + ("+changes" if git("status", "--porcelain", "-uno", "..") else "")
    except (OSError, subprocess.CalledProcessError):
        package = _installed("strata-jax")
        origin = package.read_text("direct_url.json") if package else None
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def build() -> dict[str, Any]:
    packages = {name: _installed(name) for name in ("strata-jax", "jax", "jaxlib", "numpy")}
    versions = {name: package.version if package else None for name, package in packages.items()}
    return {"commit": _commit(), "python": platform.python_version()} | versions


def _serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints belongs in the log
    engine = None
    for message in map(json.loads, sys.stdin):
        reply: dict[str, Any]
        try:
            if engine is None:
                # A repetition must read its prompt again. Another checkout may be too old to have the key.
                off = {"prefix_cache": 0} if hasattr(strata_jax.Config, "prefix_cache") else {}
                engine = strata_jax.load(config=off | message["config"], **message["keys"])
                reply = {
                    "build": build(),
                    "requested": engine.config.to_dict(),
                    "effective": engine.effective,
                }
            else:
                result = engine.generate(message["prompt"], **message["options"]).to_dict()
                reply = {key: item for key, item in result.items() if key not in _NOT_KEPT}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
