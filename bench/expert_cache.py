"""Hit rates of the expert cache with a quarter of the experts resident, and what no policy could beat.

`replay` records the model's routing once and plays it through each policy, with no clock: swaps take effect as
soon as they are chosen. `engine` runs the same prompts with a real cache.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, Int

import strata_jax
from bench import measure, workloads
from bench.harness import Command, Json, Table
from strata_jax import Engine
from strata_jax.planning.footprint import SWAPS_IN_ROUND, expert_sizes
from strata_jax.planning.planner import read_weights
from strata_jax.residency import remembered
from strata_jax.residency.heat import Heat
from strata_jax.residency.policy import best_swaps

_TOKENS = 256  # of an answer, at most
_DUAL_STEPS = 400
_CHAT = [
    "I have a week off in October and a small budget. Where in Europe should I go?",
    "I would rather travel by train. Does that change your advice?",
    "What should I pack for it?",
    "Thanks. Now write a short message that invites a friend along.",
]
_PROSE, _CODE = workloads.UNSEEN["prose"], workloads.UNSEEN["code"]
# The policy's constants were chosen on `workloads.QUESTIONS`, and on none of these.
_TEXTS = {
    "prose": _PROSE,
    "code": _CODE,
    "chat": _CHAT,
    "a change of topic": [_PROSE[0], _CODE[0], workloads.UNSEEN["counting"][0], _PROSE[1]],
}

Held = Bool[np.ndarray, "layers E"]


class Request(NamedTuple):
    prompt: Int[np.ndarray, "layers P k"]  # of the rows that prefill runs
    answer: Int[np.ndarray, "layers T k"]


def _answers(engine: Engine, text: str) -> Iterator[strata_jax.Result]:
    chat = engine.chat(max_tokens=_TOKENS)
    for prompt in _TEXTS[text]:
        yield chat.send(prompt) if text == "chat" else engine.generate(prompt, max_tokens=_TOKENS)


def _record(engine: Engine, prompts: Sequence[str], *, is_chat: bool = False) -> Iterator[Request]:
    history: list[Json] = []
    seen = 0
    for prompt in prompts:
        history = [*(history if is_chat else []), {"role": "user", "content": prompt}]
        ids = engine.render(history)
        result = engine.generate(ids, max_tokens=_TOKENS)
        chosen = np.asarray(engine.routing(ids + result.token_ids).experts)
        yield Request(chosen[:, seen : len(ids) - 1], chosen[:, len(ids) - 1 : -1])
        history.append({"role": "assistant", "content": result.text})
        seen = chosen.shape[1] if is_chat else 0


def _one_hot(chosen: Int[np.ndarray, "layers T k"], experts: int) -> Bool[np.ndarray, "T layers E"]:
    return (chosen[..., None] == np.arange(experts)).any(axis=2).swapaxes(0, 1)


def _hottest(counts: Float[np.ndarray, "layers E"]) -> Held:
    """The quarter with the greatest counts. Ties go round the layers, as in the plan."""
    rank = np.argsort(np.argsort(-counts.T, axis=None, kind="stable"))
    return (rank < counts.size // 4).reshape(counts.T.shape).T


def play(
    requests: Sequence[Request], counts: Float[np.ndarray, "layers E"], pools: Sequence[Int[np.ndarray, " n"]]
) -> tuple[int, int]:
    """Return the answers' hits, and the swaps. With no pools, nothing is swapped."""
    held, heat, hits, swaps = _hottest(counts), Heat(requests[0].answer.shape[2], counts), 0, 0

    def swap() -> int:
        count = 0
        while chosen := best_swaps(heat, held, pools, SWAPS_IN_ROUND):
            for evicted, admitted in chosen:
                held[evicted], held[admitted] = False, True
            count += len(chosen)
        return count

    for prompt, answer in requests:
        heat.observe(prompt)
        for first in range(0, answer.shape[1], heat.period):
            swaps += swap()
            rows = answer[:, first : first + heat.period]
            hits += int(held[np.arange(len(rows))[:, None, None], rows].sum())
            heat.observe(rows)
    return hits, swaps


@jax.jit
def _least_dual(chosen: Bool[Array, "T n"], held: Bool[Array, " n"], swaps: Array) -> Float[Array, ""]:
    def bound(prices: tuple[Array, Array]) -> Array:
        rents, fee = prices

        def step(best: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            (inside, outside), (is_chosen, rent) = best, now
            return (jnp.maximum(inside, outside - fee) + is_chosen - rent, jnp.maximum(inside, outside)), None

        start = jnp.where(held, 0, -fee), jnp.zeros(len(held))
        inside, outside = lax.scan(step, start, (chosen, rents))[0]
        return jnp.maximum(inside, outside).sum() + held.sum() * rents.sum() + swaps * fee

    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, _DUAL_STEPS))

    def descend(carried: tuple[Array, optax.OptState], _: None) -> tuple[tuple[Array, optax.OptState], Array]:
        logs, state = carried
        value, slope = jax.value_and_grad(lambda logs: bound((jnp.exp(logs[1:]), jnp.exp(logs[0]))))(logs)
        change, state = optimizer.update(slope, state)
        return (logs + change, state), value

    logs = jnp.log(jnp.full(1 + len(chosen), chosen.mean())).at[0].set(1)
    return lax.scan(descend, (logs, optimizer.init(logs)), length=_DUAL_STEPS)[1].min()


def most_hits(chosen: Bool[np.ndarray, "T layers E"], held: Held, swaps: int) -> float:
    """Bound the hits of any policy that starts from `held` and makes this many swaps, even one that knows the future.

    It is the Lagrangian dual. With a rent for a slot at each token and a fee for a swap, each expert's best course is
    its own, by dynamic programming. Any prices give a bound, and descent finds the lowest.
    """
    return float(_least_dual(chosen.reshape(len(chosen), -1), held.ravel(), swaps))


def replay(model: str, repeats: int) -> Table:
    """The hits are those of the answers' rows. Each text starts a new cache."""
    yield ["Text", "Policy", "Hit rate", "MB swapped", "Best possible for those", "Share of it"]
    sizes = [expert_sizes(block) for block in read_weights(strata_jax.Config(model=model))[1].blocks]
    experts, size = np.mean([each for each in sizes if each[0]], axis=0).astype(int)
    with measure.load(model, draft="none") as engine:
        texts = {name: list(_record(engine, each, is_chat=name == "chat")) for name, each in _TEXTS.items()}
        profile = engine.profile(workloads.QUESTIONS, max_tokens=_TOKENS).counts
    every, nothing = np.arange(profile.size).reshape(profile.shape), np.zeros(profile.shape)
    policies = {
        "adapt: off": (nothing, []),
        "adapt: off, with a profile": (profile, []),
        "slots for each layer": (nothing, list(every)),
        "the default": (nothing, [every.ravel()]),
        "the default, on a later start": (profile, [every.ravel()]),
    }
    for text, requests in texts.items():
        chosen = _one_hot(np.concatenate([request.answer for request in requests], axis=1), experts)
        for name, (counts, pools) in policies.items():
            hits, swaps = play(requests, counts, pools)
            row = [text, name, f"{hits / chosen.sum():.1%}", f"{swaps * size / 1e6:.0f}"]
            best = most_hits(chosen, _hottest(counts), swaps) if swaps else None
            yield [*row, f"{best / chosen.sum():.1%}", f"{hits / best:.1%}"] if best else [*row, "", ""]


def engine(model: str, repeats: int) -> Table:
    """These hits include the prompts' rows, as `counters` does. The cache's folder is new, so nothing is remembered."""
    yield ["Text", "adapt", "Hit rate", "Swaps", "Equal to all resident"]
    with measure.load(model, draft="none", prefix_cache="auto") as whole:
        quarter = whole.plan.experts // 4
        wanted = {text: [result.logprobs for result in _answers(whole, text)] for text in _TEXTS}
    load: Callable[..., Engine] = functools.partial(
        measure.load, model, draft="none", prefix_cache="auto", expert_cache=quarter
    )
    for text in _TEXTS:
        for adapt in ("off", "auto"):
            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.object(remembered, "cache_folder", Path(folder).joinpath),
                load(adapt=adapt) as partial,
            ):
                results = list(_answers(partial, text))
            hits, misses, swaps = measure.totals(results, "expert_hits", "expert_misses", "expert_swaps")
            is_equal = [result.logprobs for result in results] == wanted[text]
            yield [text, adapt, f"{hits / (hits + misses):.1%}", swaps, is_equal]


if __name__ == "__main__":
    Command("bench.expert_cache", __doc__, repeats=1).run_sections(replay, engine)
