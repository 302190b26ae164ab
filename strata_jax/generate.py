"""Generate text. It streams to standard output; notices and a summary go to standard error."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from strata_jax import Config, Engine, Result, Step, StrataError
from strata_jax.api import cli
from strata_jax.api.options import Options
from strata_jax.api.result import summarize
from strata_jax.base import files
from strata_jax.base.notes import say
from strata_jax.base.paths import user_path
from strata_jax.base.settings import Listed, between, parse
from strata_jax.placement import profile

_EXAMPLE = "Explain in two sentences what a mixture-of-experts model is."
_Ids = Listed[Annotated[int, between(-(2**31), 2**31)]]  # the engine holds them to the vocabulary


def _parser() -> cli.Parser:
    parser = cli.Parser("strata_jax.generate", __doc__)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument(
        "--prompt", metavar="TEXT", help="with no prompt, a piped one is read, or else an example"
    )
    prompt.add_argument("--prompt_file", metavar="FILE", help="UTF-8 text, up to 64 MiB")
    prompt.add_argument("--prompt_ids", metavar="1,2,3", help="token ids, used as they are")
    parser.add_switch("json", "print only the result, as JSON")
    parser.add_switch("chat", "a conversation: each line of input is a turn")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--trace", metavar="FILE", help="write the timeline: .json for Perfetto, or a .png, .svg or .pdf"
    )
    parser.add_argument("--record_profile", metavar="FILE", help="add this request's experts to a profile")
    parser.add_settings(Options)
    parser.add_config()
    return parser


def _prompt(args: Any) -> str | list[int] | None:
    if args.prompt_ids is not None:
        try:
            return list(parse("prompt_ids", _Ids, args.prompt_ids))
        except StrataError:
            raise StrataError(
                f"prompt_ids must be integers with commas between, not {args.prompt_ids!r:.60}"
            ) from None
    text = args.prompt if args.prompt_file is None else files.read_text(args.prompt_file)
    if text is None and not args.chat:
        piped = sys.stdin is not None and not sys.stdin.isatty()
        text = (
            files.text_from(sys.stdin.buffer.read(files.MAX_TEXT_BYTES + 1), "standard input")
            if piped
            else ""
        )
        if not text:
            say(f"no prompt was given, so here is an example: {_EXAMPLE}")
            text = _EXAMPLE
    if text is not None and args.prompt is None and not args.raw:
        text = text.rstrip("\n")  # a file's last line end is not part of the message
    if text is not None and not (text if args.raw else text.strip()):
        raise StrataError("the prompt is empty")
    return text and _textual(text)


def _textual(prompt: str) -> str:
    if "\0" in prompt:  # a binary file, or UTF-16 with no mark
        raise StrataError("the prompt has NUL characters, so it is not text; save it as UTF-8")
    return prompt


def _show(steps: Iterator[Step], args: Any) -> Result:
    for step in steps:
        if not args.json:
            if args.chat:  # otherwise it is in the text
                print(step.thinking, end="", file=sys.stderr, flush=True)
            print(step.text, end="", flush=True)
    assert step.result
    print(json.dumps(step.result.to_dict()) if args.json else "", flush=True)
    say(summarize(step.result))
    if args.trace and args.trace.lower().endswith(".json"):
        step.result.timeline.save_trace(args.trace)
    elif args.trace:
        from strata_jax.base import plots

        plots.save(step.result.timeline.plot(), args.trace)
    return step.result


def _lines(first: str | None) -> Iterator[str]:
    yield from [first] if first else []
    while sys.stdin:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline(files.MAX_TEXT_BYTES + 1)):
            return
        if text := files.text_from(line, "standard input").strip():
            yield _textual(text)


def _check_outputs(args: Any, config: Config) -> None:
    if args.record_profile:
        profile.read_if_there(args.record_profile)
    if not args.trace:
        return
    if Path(args.trace).suffix.lower() not in (".json", ".png", ".svg", ".pdf"):
        raise StrataError(f"trace must end in .json, .png, .svg or .pdf, not {args.trace!r}")
    trace = user_path(args.trace).resolve()
    others = {name: getattr(args, name) for name in ("config", "prompt_file", "record_profile")}
    for name, path in (others | {"expert_profile": config.expert_profile}).items():
        if path and user_path(path).resolve() == trace:
            raise StrataError(f"--trace would overwrite {path}, which is also the {name}")
    for model in filter(None, [config.model, config.mtp]):
        if _is_other_json(trace) and user_path(model).resolve() in trace.parents:
            raise StrataError(f"--trace would overwrite {args.trace}, which is in the model's folder")


def _is_other_json(path: Path) -> bool:
    """Any but an earlier trace."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"traceEvents"' not in file.read(64)


def _main(args: Any) -> None:
    config, options = cli.config_from(args), cli.given(args, Options)
    Options(**options)  # every mistake that can be is found before the model loads
    if (args.chat or args.system) and (args.raw or args.prompt_ids is not None):
        raise StrataError(
            "--chat and --system need the chat template, so they exclude --raw and --prompt_ids"
        )
    if args.chat and args.record_profile:
        raise StrataError("--record_profile takes one prompt, so it excludes --chat")
    _check_outputs(args, config)
    prompt: Any = _prompt(args)
    with Engine(config) as engine:
        if args.chat:
            chat = engine.chat(args.system, **options)
            for line in _lines(prompt):
                _show(chat.stream(line), args)
            return
        if args.system:
            prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]
        ids = engine.render(prompt, **options)
        result = _show(engine.stream(ids, **options), args)
        if args.record_profile:
            profile.add_to_file(args.record_profile, engine.routing(ids + result.token_ids).profile())


if __name__ == "__main__":
    cli.run(_main, _parser())
