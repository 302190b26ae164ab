"""One engine start. It uses only the public API, so that any checkout's interpreter can run this file.

The first JSON line on standard input loads the engine, and each later one is a request. Each gets one line back.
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


def _commit() -> str | None:
    def git(*args: str) -> str:
        folder = Path(strata_jax.__file__).parent
        return subprocess.check_output(
            ["git", *args], cwd=folder, text=True, stderr=subprocess.DEVNULL
        ).strip()

    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # not a copy installed inside some other repository
        return git("rev-parse", "HEAD") + ("+changes" if git("status", "--porcelain", "-uno", "..") else "")
    except (OSError, subprocess.CalledProcessError):
        origin = importlib.metadata.distribution("strata-jax").read_text("direct_url.json")
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def _build() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("strata-jax", "jax", "jaxlib", "numpy")}
    return {"commit": _commit(), "python": platform.python_version()} | versions


def _serve() -> None:
    replies, engine = os.fdopen(os.dup(1), "w"), None
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    for message in map(json.loads, sys.stdin):
        reply: dict[str, Any]
        try:
            if engine is None:
                engine = strata_jax.load(config=message["config"], **message["keys"])
                reply = {
                    "build": _build(),
                    "requested": engine.config.to_dict(),
                    "effective": engine.effective,
                }
            else:
                result = engine.generate(message["prompt"], **message["options"]).to_dict()
                reply = {
                    key: item for key, item in result.items() if key not in ("text", "requested", "effective")
                }
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
