"""Write a model, with its tokenizer and template, as an Orbax checkpoint that `--model` accepts."""

from typing import Any

from strata_jax.base.notices import say
from strata_jax.cli import flags
from strata_jax.models.registry import read_model
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.checkpoint import write_checkpoint
from strata_jax.weights.locate import open_model

_EXAMPLES = ["-m model.gguf --output checkpoint"]


def _parser() -> flags.Parser:
    parser = flags.Parser("strata_jax.convert", __doc__, _EXAMPLES)
    parser.add_argument("--model", help="a file, a folder, org/repo[:Q4_K_M], or a huggingface.co link")
    parser.add_argument("--config", metavar="FILE", help="take the model from this YAML file")
    parser.add_argument(
        "--output", required=True, metavar="FOLDER", help="the checkpoint; it must not exist yet"
    )
    return parser


def _main(args: Any) -> None:
    file = open_model(flags.config_from(args).model)
    read_model(file), Tokenizer(file.metadata, name=file.path)  # refuse now what could not be run later
    write_checkpoint(file, args.output)
    say(f"wrote {args.output}")


if __name__ == "__main__":
    flags.run(_main, _parser())
