"""Generate text. It streams to standard output; notices and a summary go to standard error."""

from typing import Any

from strata_jax.cli import flags, input
from strata_jax.cli.output import Screen
from strata_jax.engine import Engine
from strata_jax.planning import profile

_EXAMPLES = [
    '"What is the capital of France?"',
    '-m model.gguf -n 1024 --temp 0.7 "Write a poem."',
    "-hf org/repo:Q4_K_M --config p4x3.yaml --prompt-file question.txt",
]


def _parser() -> flags.Parser:
    parser = flags.Parser("strata_jax.generate", __doc__, _EXAMPLES)
    input.add_flags(parser, for_chat=False)
    return parser


def _main(args: Any) -> None:
    config, options = input.checked_settings(args)
    prompt: Any = input.only_prompt(args)
    if args.system:
        prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]
    with Engine(config) as engine:
        ids = engine.render(prompt, **options)
        result = Screen.of(args).show(engine.stream(ids, **options))
        if args.record_profile:
            profile.add_to_file(args.record_profile, engine.routing(ids + result.token_ids).profile())


if __name__ == "__main__":
    flags.run(_main, _parser())
