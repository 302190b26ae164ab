"""The flags of `generate` and `chat`."""

from typing import Any

from strata_jax.api import cli
from strata_jax.api.options import Options
from strata_jax.base.config import Config
from strata_jax.base.errors import StrataError
from strata_jax.terminal.outputs import check_outputs


def add(parser: cli.Parser, *, for_chat: bool) -> None:
    purpose = "the first message" if for_chat else "piped text goes before it; with neither, an example"
    inputs, outputs = parser.group("input"), parser.group("output")
    inputs.add_argument("plain_prompt", nargs="?", metavar="PROMPT", help=purpose)
    prompt = inputs.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="the same, as a flag")
    prompt.add_argument("--prompt-file", metavar="FILE", help="UTF-8 text, up to 64 MiB")
    inputs.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_switch("json", "print only the result, as JSON", "output")
    outputs.add_argument(
        "--trace", metavar="FILE", help="write the timeline: .json for Perfetto, or a .png, .svg or .pdf"
    )
    if for_chat:
        parser.set_defaults(chat=True, prompt_ids=None, record_profile=None)
    else:
        prompt.add_argument("--prompt-ids", metavar="1,2,3", help="token ids, used as they are")
        parser.add_switch("chat", "hold a conversation, as strata-jax chat does", "input")
        outputs.add_argument(
            "--record-profile", metavar="FILE", help="add this request's experts to a profile"
        )
    parser.group("model")  # so that the help has it before the options
    parser.add_settings(Options)
    parser.add_config()


def checked_settings(args: Any) -> tuple[Config, dict[str, Any]]:
    """The config, and the options that were given. Every mistake that can be is found before the model loads."""
    config, options = cli.config_from(args), cli.given(args, Options)
    Options(**options)
    if (args.chat or args.system) and (args.raw or args.prompt_ids is not None):
        raise StrataError("chat and --system need the chat template, so they exclude --raw and --prompt-ids")
    if args.chat and args.record_profile:
        raise StrataError("--record-profile takes one prompt, so it excludes --chat")
    check_outputs(args, config)
    return config, options
