"""Run quantized mixture-of-experts GGUF models that are too large for any one device."""

import runpy
import sys

from strata_jax import __version__
from strata_jax.base.display import PROGRAM, section
from strata_jax.base.errors import unknown
from strata_jax.base.notices import say

_COMMANDS = {
    "generate": "answer one prompt",
    "chat": "hold a conversation in the terminal",
    "serve": "serve OpenAI's and Anthropic's protocols over HTTP",
    "plan": "say whether a model will run here, and how fast, before downloading it",
    "convert": "write a model as an Orbax checkpoint",
    "fit-draft": "train a draft head, which speeds up a model that has no MTP block",
}
_EXAMPLES = [
    'generate "What is the capital of France?"',
    "chat -m model.gguf",
    "plan -hf ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:IQ3_XXS --config p4x3.yaml",
    "serve --help",
]


def _help() -> str:
    parts = [
        f"usage: {PROGRAM} COMMAND [FLAGS]\n       {PROGRAM} --version",
        __doc__,
        section("commands", [f"{name:<12}{purpose}" for name, purpose in _COMMANDS.items()]),
        section("examples", [f"{PROGRAM} {example}" for example in _EXAMPLES]),
    ]
    return "\n\n".join(parts)


def main() -> None:
    """Run the `strata-jax` command. Each subcommand is the module of that name, run as `python -m` runs it."""
    first = sys.argv.pop(1) if sys.argv[1:] else "--help"
    command = first.lower().replace("_", "-")
    if command in ("--help", "-h", "help"):
        print(_help())
    elif command == "--version":
        print(PROGRAM, __version__)
    elif command in _COMMANDS:
        runpy.run_module(f"strata_jax.{command.replace('-', '_')}", run_name="__main__", alter_sys=True)
    else:
        say(f"error: {unknown('command', first, _COMMANDS)}")
        sys.exit(1)


if __name__ == "__main__":
    main()
