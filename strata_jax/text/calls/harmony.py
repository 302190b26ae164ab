"""gpt-oss: a call is a message whose header names the function, and whose text is a JSON object. It ends the turn.

Thinking and the answer are messages too, so the grammar is that of the whole turn. The parser sees only what
`text/thinking.py` leaves of it, in which a call's header has one short form.
"""

from collections.abc import Mapping, Sequence

from strata_jax.text.calls import json_calls, schemas
from strata_jax.text.calls.syntax import Cursor, Function, Mismatch, Reading, Syntax
from strata_jax.text.messages import Tool, Toolbox

START = "<|start|>"
CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
ROLE = f"{START}assistant"
FINAL = f"{CHANNEL}final{MESSAGE}"
FUNCTIONS = "functions."

# In Lark, a bare <|name|> is that token, and never its spelling.
_MESSAGES = f"""
thought: role {CHANNEL} "analysis" {MESSAGE} {END}
preamble: role {CHANNEL} "commentary" {MESSAGE} TEXT {END}
final: role {CHANNEL} "final" body
role: {START} "assistant"
body: (" " TYPE | " "? {_CONSTRAIN} TYPE)? {MESSAGE}
TYPE: "json" | "JSON" | "code"
ANY: /(?s:.*)/
"""


def short_header(recipient: str) -> str:
    """Return the one form in which the parser sees the header of a call."""
    return f"to={recipient}{MESSAGE}"


class HarmonyCalls(Syntax):
    tags = (f"to={FUNCTIONS}",)
    lead = ""
    opening = tags[0]
    frames_answers = True

    def fits(self, template: str) -> bool:
        return all(word in template for word in (START, CHANNEL, MESSAGE, FUNCTIONS))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        header = yield from cursor.accept(*(name + MESSAGE for name in tools))
        if not header:
            raise Mismatch
        cursor.emit("call", header.removesuffix(MESSAGE))
        yield from json_calls.read_arguments(cursor)

    def rules(self, toolbox: Toolbox) -> str:
        # The recipient comes either before the channel or after it.
        channel = f'{CHANNEL} ("commentary" | "analysis")'
        lines = [f'TO: " to={FUNCTIONS}"', f"channel: {channel}"]
        choices = []
        for i, tool in enumerate(toolbox.tools.values()):
            name = schemas.literal(tool.name)
            lines.append(f"arguments{i}: {schemas.arguments_rule(tool)}")
            choices.append(f"(TO {name} channel | channel TO {name}) body arguments{i}")
        return "\n".join([*lines, f"call: role ({' | '.join(choices)})"])

    def grammar(self, toolbox: Toolbox, *, has_format: bool) -> str:
        # The guide keeps a thought's text from the grammar. One thought is all, so that a budget is final.
        answer = "final @format" if has_format else "final TEXT"
        endings = [] if toolbox.must_call else [answer]
        preamble = "" if has_format or toolbox.must_call else "preamble?"
        lines = ["TEXT: ANY"]
        if toolbox.tools:  # text must not spell a call's short header
            lines = [f'TEXT: ANY & ~(ANY "{MESSAGE}" ANY)', self.rules(toolbox)]
            endings.append("call")
        return "\n".join([f"start: thought? {preamble} ({' | '.join(endings)})", *lines, _MESSAGES])

    def written(self, calls: Sequence[Function]) -> str:
        return "\n".join(
            short_header(FUNCTIONS + call["name"]) + schemas.dumps(call["arguments"]) for call in calls
        )
