"""Runs the Python blocks of a page of the manual on a tiny model, and checks what they print."""

import contextlib
import re
import types

import numpy as np
import pytest

import strata_jax
from tests.support.common import ROOMY, scripted

CHANGED_WEIGHTS = "### Generating with changed weights"  # the last section of python.md that has a block
_CALL = '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Paris"}}]<|im_end|>'


@contextlib.contextmanager
def running(page, model, folder):
    """Run a page's blocks in order, and yield their variables and the arguments of each `print`.

    `model` has Granite's template. Every page gets it in one shape, so they share their compiled programs.
    """
    load, send = strata_jax.load, strata_jax.Chat.send
    printed = []
    names = {"print": lambda *values: printed.append(values)}

    def send_and_call(chat, message, **options):
        """Random weights would not call the tool, and the page's loop over the calls would never run."""
        if "weather" in message:
            call, lengths = names["engine"].tokenizer.encode(_CALL), []

            def say_the_call(so_far, logits):
                lengths.append(len(so_far))
                return scripted(call, lengths[0])(so_far, logits)

            options |= {"logits_processor": say_the_call, "max_tokens": len(call)}
        return send(chat, message, **options)

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as engines:
        patch.setattr(strata_jax, "load", lambda **keys: engines.enter_context(load(model, **keys | ROOMY)))
        patch.setattr(strata_jax.Chat, "send", send_and_call)
        patch.chdir(folder)
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
        yield types.SimpleNamespace(**names), printed


def check_readme(names, printed):
    [(answer,), (experts,)] = printed
    assert answer == "".join(step.text for step in names.engine.stream("Name a river.", max_tokens=32)) != ""
    assert len(experts) >= len(names.engine.tokenizer.encode("The Nile flows north."))
    assert all(len(set(chosen)) == len(chosen) > 1 for chosen in experts.tolist())


def check_python(names, printed):
    result, reused, messages, logits, total, hidden, routing, scores, steered, ablated, processed = printed
    tokens = len(names.routing.token_ids)
    assert result[0] and result[1] in ("stop", "length") and result[2] > 0
    assert reused[0] > 0
    assert messages[0] == names.other.messages and len(names.other.messages) == 3
    assert logits[0][0] == tokens and total[0] < 0
    assert hidden[0][:2] == (2, tokens)
    assert routing[0] == routing[1] and routing[0][1] == tokens
    assert np.shape(scores[0]) == (2,) and max(scores[0]) < 0
    assert steered[0].logprobs[0] != names.engine.generate("Today I feel", raw=True, max_tokens=1).logprobs[0]
    assert ablated[0] < 0 and ablated[0] != total[0]
    assert processed[0].token_ids and 0 not in processed[0].token_ids


def check_tools(names, printed):
    [(answer,), call, (follow_up,)] = printed
    assert re.match(r'\{ ?"kind": ?"(cat|dog)"', answer)
    assert call == ("get_weather", {"city": "Paris"})
    roles = [message["role"] for message in names.chat.messages]
    assert roles == ["user", "assistant", "tool", "assistant"] and follow_up


def check_gradients(names, printed):
    (shape, storage, _), (norm,) = printed[-2:]
    assert shape == names.query.dequantize().shape and storage.isupper()
    assert 0 < norm < np.inf
