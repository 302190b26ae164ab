"""Hold a conversation. In it, /help lists the commands and keys. Each line of piped input is a turn."""

from strata_jax.cli import flags as cli
from strata_jax.cli import input, session

_EXAMPLES = ["-m model.gguf", '-hf org/repo:Q4_K_M -n 4096 -c 32768 --system "Answer briefly."']


def _parser() -> cli.Parser:
    parser = cli.Parser("strata_jax.chat", __doc__, _EXAMPLES)
    input.add(parser, for_chat=True)
    return parser


if __name__ == "__main__":
    cli.run(session.converse, _parser())
