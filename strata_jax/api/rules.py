"""From a request's options to the rules by which its answer is constrained and read."""

from typing import NamedTuple

from strata_jax.api.options import Options, format_of, has_set_start, toolbox_of, wants_thinking
from strata_jax.api.prompts import template_for
from strata_jax.api.runtime import Runtime
from strata_jax.text.calls.syntax import CallReader
from strata_jax.text.channels import channels_after
from strata_jax.text.guide import Bounds, Guide
from strata_jax.text.stream import CallSigns
from strata_jax.text.thinking import Phase, Thinking, thinking_after
from strata_jax.text.tokenizer import checked_ids, suppressed_ids
from strata_jax.text.tools import Toolbox

# A notice may be logged, so it quotes nothing of the request.
_LOOSE = "a schema has rules that cannot be enforced, so an answer may break them; its warnings name them"


class Rules(NamedTuple):
    thinking: Thinking
    guide: Guide | None
    reader: CallReader | None
    call_signs: CallSigns | None
    has_format: bool
    warnings: list[str]


def _between_tags(runtime: Runtime, prompt: list[int], options: Options, call: str | None) -> Thinking:
    """Where a grammar says how the answer starts, thinking is let in only if it is the model's habit."""
    is_expected = not options.raw and wants_thinking(options) is not False
    is_habit = is_expected and template_for(runtime, options).dialect.leaves_thinking_to_the_model
    may_open = is_habit or not has_set_start(options)
    return thinking_after(
        runtime.tokenizer, prompt, may_open=may_open, call=call, is_continued=options.continue_final_message
    )


def _guide(
    runtime: Runtime, start: int, options: Options, thinking: Thinking, request: int, *, has_channels: bool
) -> tuple[Guide | None, list[str]]:
    """With the warnings of its grammar."""
    wanted, toolbox, tokenizer = format_of(options), toolbox_of(options), runtime.tokenizer
    # Harmony's template cannot turn thinking off, but a thought can be empty.
    budget = 0 if has_channels and wants_thinking(options) is False else options.thinking_budget
    if thinking.first.phase is Phase.ANSWER:
        budget = None
    if has_channels and budget is not None and not options.ignore_eos:
        toolbox = toolbox or Toolbox({})  # only a grammar keeps the model from opening thought after thought
    ends = {*tokenizer.stop_ids, *(options.stop_ids or ())}
    bounds = Bounds(runtime.vocabulary, budget, options.min_tokens, ends)
    if not (wanted.name or toolbox):
        is_bounded = budget is not None or options.min_tokens or suppressed_ids(tokenizer)
        return Guide(None, thinking, bounds, start) if is_bounded else None, []
    constraint = runtime.constraints.acquire((request, options.digest, toolbox is None), wanted, toolbox)
    return Guide(constraint, thinking, bounds, start), list(constraint.warnings.result())


def rules_of(runtime: Runtime, prompt: list[int], options: Options, request: int = 0) -> Rules:
    """Answers with equal options and one number as their `request` share a constraint's worker."""
    checked_ids(options.stop_ids or (), runtime.vocabulary)
    dialect, toolbox = template_for(runtime, options).dialect, toolbox_of(options)
    syntax, has_format = dialect.call_syntax() if toolbox else None, bool(format_of(options).name)
    reader = signs = call = None
    if syntax and toolbox and toolbox.tools:
        reader, call = CallReader(syntax, toolbox.tools, has_format=has_format), syntax.tags[0]
        signs = CallSigns((*syntax.tags, *syntax.untagged_openings(toolbox.tools)), only_at_start=has_format)
    is_framed = dialect.syntax is not None and dialect.syntax.frames_answers
    channels = channels_after(runtime.tokenizer, prompt) if is_framed else None
    thinking = channels or _between_tags(runtime, prompt, options, call)
    guide, warnings = _guide(
        runtime, len(prompt), options, thinking, request, has_channels=channels is not None
    )
    if warnings:
        runtime.notes.differs(_LOOSE)
    return Rules(thinking, guide, reader, signs, has_format, warnings)
