"""Perplexity of a model on a text, and its mean KL divergence from a reference file.

The reference runs with an F32 cache. With --llama-python, llama.cpp computes the reference instead, and
its own figures for the model are given too.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import strata_jax
from bench import workloads
from bench.cpu import llama_peer
from bench.harness import Command, Table
from strata_jax import StrataError
from strata_jax.base.files import read_text
from strata_jax.cli import flags
from strata_jax.text.template import with_bos

_MOST_TOKENS = 8192  # the logits of each run are held in memory


def score(logits: np.ndarray, reference: np.ndarray, ids: list[int]) -> tuple[float, float, float]:
    """The perplexity, the mean KL from the reference in nats, and the share of equal top tokens."""
    if logits.shape != reference.shape:
        raise StrataError("the model and the reference have different vocabularies")
    surprise, divergence = [], []
    for i in range(len(logits)):
        own, wanted = log_softmax(logits[i].astype(float)), log_softmax(reference[i].astype(float))
        divergence.append(np.exp(wanted) @ (wanted - own))
        if i + 1 < len(ids):
            surprise.append(-own[ids[i + 1]])
    same_top = np.mean(logits.argmax(1) == reference.argmax(1))
    return float(np.exp(np.mean(surprise))), float(np.mean(divergence)), float(same_top)


def _peer_logits(python: str, model: str, ids: list[int]) -> np.ndarray:
    with (
        tempfile.TemporaryDirectory() as folder,
        llama_peer.started(python, model, n_ctx=len(ids) + 8, logits_all=True) as ask,
    ):
        ask(prompt=ids, save_logits=f"{folder}/logits.npy")
        return np.asarray(np.load(f"{folder}/logits.npy"))


def _table(args: Any) -> Table:
    if not 2 <= args.tokens <= _MOST_TOKENS:
        raise StrataError(f"tokens must be from 2 to {_MOST_TOKENS}")
    text = read_text(args.text) if args.text else workloads.PROSE + workloads.FUNCTION
    config = flags.config_from(args)
    with strata_jax.Engine(config) as engine:
        ids = with_bos(engine.tokenizer, engine.tokenizer.encode(text))[: args.tokens]
        if len(ids) < 2:
            raise StrataError("the text has fewer than two tokens")
        runs = {f"{Path(config.model).name}, {config.kv} cache": np.asarray(engine.logits(ids))}
    if args.llama_python:
        runs["the same file in llama.cpp"] = _peer_logits(args.llama_python, config.model, ids)
        reference = _peer_logits(args.llama_python, args.reference, ids)
    else:
        with strata_jax.load(args.reference, config, kv="f32", mtp=None) as engine:
            reference = np.asarray(engine.logits(ids))
    yield [f"{len(ids)} tokens", "Perplexity", "Mean KL", "Same top token"]
    for name, logits in (runs | {"the reference": reference}).items():
        perplexity, kl, same = score(logits, reference, ids)
        yield [name, f"{perplexity:.3f}", f"{kl:.4f}", f"{same:.1%}"]


if __name__ == "__main__":
    command = Command("bench.quality", __doc__)
    command.add_argument("--reference", required=True, help="the same model at a higher precision")
    command.add_argument("--text", metavar="FILE", help="default: built-in prose and code")
    command.add_argument("--tokens", type=int, default=500, help="how many tokens of the text to use")
    command.add_argument("--llama-python", help="a Python with llama-cpp-python")
    command.add_config()
    command.run(lambda args, report: report.show(_table(args)))
