"""From a request's options to the rules by which its answer is constrained and read."""

from typing import NamedTuple

from strata_jax.api.options import Options, format_of, has_set_start, toolbox_of, wants_thinking
from strata_jax.api.runtime import Runtime
from strata_jax.text.calls.syntax import CallReader
from strata_jax.text.channels import channels_after
from strata_jax.text.guide import Guide
from strata_jax.text.thinking import Phase, Thinking, thinking_after
from strata_jax.text.tokenizer import checked_ids
from strata_jax.text.tools import Toolbox


class Rules(NamedTuple):
    thinking: Thinking
    guide: Guide | None
    reader: CallReader | None
    call_tags: tuple[str, ...]
    has_format: bool


def _between_tags(runtime: Runtime, prompt: list[int], options: Options, call: str | None) -> Thinking:
    """Where a grammar says how the answer starts, thinking is let in only if it is the model's habit."""
    is_expected = not options.raw and wants_thinking(options) is not False
    is_habit = is_expected and runtime.template.dialect.leaves_thinking_to_the_model
    may_open = is_habit or not has_set_start(options)
    return thinking_after(runtime.tokenizer, prompt, may_open=may_open, call=call)


def rules_of(runtime: Runtime, prompt: list[int], options: Options) -> Rules:
    checked_ids(options.stop_ids or (), runtime.vocabulary)
    dialect, wanted, toolbox = runtime.template.dialect, format_of(options), toolbox_of(options)
    syntax = dialect.call_syntax() if toolbox else None
    reader = CallReader(syntax, toolbox.tools) if syntax and toolbox and toolbox.tools else None
    call_tags = syntax.tags if syntax and reader else ()
    is_framed = dialect.syntax is not None and dialect.syntax.frames_answers
    channels = channels_after(runtime.tokenizer, prompt) if is_framed else None
    thinking = channels or _between_tags(runtime, prompt, options, call=call_tags[0] if call_tags else None)
    # Harmony's template cannot turn thinking off, but a thought can be empty.
    budget = 0 if channels and wants_thinking(options) is False else options.thinking_budget
    if thinking.first.phase is Phase.ANSWER:
        budget = None
    if channels and budget is not None and not options.ignore_eos:
        toolbox = toolbox or Toolbox({})  # only a grammar keeps the model from opening thought after thought
    matcher = runtime.grammars.matcher(wanted, toolbox)
    is_guided = matcher is not None or budget is not None
    guide = Guide(matcher, thinking, budget, len(prompt)) if is_guided else None
    return Rules(thinking, guide, reader, call_tags, has_format=bool(wanted.names))
