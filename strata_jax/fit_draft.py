"""Train a draft head for a model that has no MTP block, and write it as a GGUF that `--mtp` loads."""

from typing import Annotated, Any

from strata_jax.base.errors import StrataError
from strata_jax.base.notices import say
from strata_jax.base.settings import between, parse
from strata_jax.cli import flags
from strata_jax.training.head import Recipe
from strata_jax.training.material import Material

_EXAMPLES = ["-m model.gguf --output head.gguf --minutes 45"]
_Minutes = Annotated[float, between(0.01, 10_000)]


def _parser() -> flags.Parser:
    parser = flags.Parser("strata_jax.fit_draft", __doc__, _EXAMPLES)
    parser.add_argument("--output", required=True, metavar="FILE", help="the head, such as head.gguf")
    either = parser.add_mutually_exclusive_group()
    help = "answer these, one to a line, not the built-in ones"
    parser.add_argument("--prompts", metavar="FILE", help=help, group=either)
    parser.add_argument("--text", metavar="FILE", help="learn from this text, not from answers", group=either)
    parser.add_argument("--minutes", default=30, metavar="N", help="to gather data and train (default: 30)")
    parser.add_config()
    return parser


def _material(args: Any) -> Material:
    if args.text is not None:
        return Material.of_text(args.text)
    return Material.built_in() if args.prompts is None else Material.of_prompts(args.prompts)


def _main(args: Any) -> None:
    flags.require_extra("train", "optax", user="fit_draft")
    from strata_jax.api.fitting import fit

    if args.mtp:
        raise StrataError("fit_draft reads no --mtp; name the head to write with --output")
    config, minutes = flags.config_from(args), parse("minutes", _Minutes, args.minutes)
    found = fit(config, _material(args), args.output, 60 * minutes, Recipe())
    say(f"wrote {args.output}; give it as --mtp")
    print(f"{found.accepted:.1%} of {found.drafts:,} first drafts are accepted on held-out data")


if __name__ == "__main__":
    flags.run(_main, _parser())
