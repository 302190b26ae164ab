"""Hold a conversation. In it, /help lists the commands and keys. Each line of piped input is a turn."""

from strata_jax.cli import flags, input, session

_EXAMPLES = ["-m model.gguf", '-hf org/repo:Q4_K_M -n 4096 -c 32768 --system "Answer briefly."']


def _parser() -> flags.Parser:
    parser = flags.Parser("strata_jax.chat", __doc__, _EXAMPLES)
    input.add_flags(parser, for_chat=True)
    return parser


if __name__ == "__main__":
    flags.run(session.converse, _parser())
