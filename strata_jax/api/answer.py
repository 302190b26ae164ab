"""An answer as it grows: its text, its thinking, and why it ends."""

from strata_jax.api.options import Options
from strata_jax.api.result import Step
from strata_jax.scheduling.request import Token
from strata_jax.text.stream import TextStream
from strata_jax.text.tokenizer import Tokenizer, special_id


class Answer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], options: Options, context: int, *, split_thinking: bool
    ) -> None:
        self._tokenizer, self._options, self._room = tokenizer, options, context - len(prompt)
        self._answer, self._thoughts = TextStream(tokenizer, options.stop), TextStream(tokenizer)
        self._open, self._close = (
            special_id(tokenizer, tag) if split_thinking else None for tag in ("<think>", "</think>")
        )
        # Some templates open the thinking themselves.
        self._in_thinking = self._open is not None and tokenizer.decode(prompt[-3:]).rstrip().endswith(
            "<think>"
        )
        self._after_tag = self._in_thinking
        self.prompt, self.end = prompt, min(len(prompt) + options.max_tokens, context)
        self.text, self.thinking = "", "" if split_thinking else None
        self.tokens: list[Token] = []
        self.finish_reason = self._limit()
        self.chosen = 0  # tokens, with an end token among them

    def _limit(self) -> str | None:
        count = len(self.tokens)
        return "length" if count >= self._options.max_tokens else "context" if count >= self._room else None

    def _step(self, text: str, token: Token | None = None) -> Step:
        if self._after_tag:  # the blank lines round a tag belong to the template
            text = text.lstrip("\n")
            self._after_tag = not text
        answer, thought = ("", text) if self._in_thinking else (text, "")
        self.text += answer
        self.thinking = None if self.thinking is None else self.thinking + thought
        if token is None:
            return Step(text=answer, thinking=thought)
        return Step(
            text=answer, thinking=thought, token_id=token.id, logprob=token.logprob, drafted=token.drafted
        )

    def take(self, token: Token) -> Step | None:
        """The step for a token, or None if it is an end token."""
        self.chosen += 1
        if token.id in self._tokenizer.stop_ids and not self._options.ignore_eos:
            self.finish_reason = "stop"
            return None
        self.tokens.append(token)
        if token.id == (self._close if self._in_thinking else self._open) and not self.text.strip():
            self._in_thinking, self._after_tag, text = not self._in_thinking, True, ""
        else:
            text = (self._thoughts if self._in_thinking else self._answer).push(token.id)
        self.finish_reason = "stop" if self._answer.stopped else self._limit()
        return self._step(text, token)

    def close(self) -> Step:
        return self._step((self._thoughts if self._in_thinking else self._answer).flush())
