"""What the benchmarks are made of: prompts, scores, the simulation and tables."""

import contextlib
import itertools
import json
import math
import socket
import sys
import types

import numpy as np
import pytest

from bench import gpu_speed, harness, peers, quality, simulate, workloads
from bench.cpu import servers
from bench.gpu import compiler
from strata_jax import StrataError, Tokenizer
from strata_jax.text.template import ChatTemplate
from tests.support import tiny


@pytest.mark.parametrize("workload", workloads.WORKLOADS)
def test_a_prompt_has_its_length_and_keeps_its_task(workload):
    tokenizer = Tokenizer(tiny.tokenizer_metadata())
    ids = workloads.prompt_ids(ChatTemplate(tiny.TEMPLATE, tokenizer), workload, 300)
    assert len(ids) == 300 and workloads.WORKLOADS[workload][2] + "<|im_end|>" in tokenizer.decode(ids)


def test_perplexity_and_kl():
    own, reference = np.log([[0.25, 0.75]] * 2) + 3, np.log([[0.6, 0.4]] * 2)
    kl = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.75)
    assert quality.score(own, reference, [1, 0]) == pytest.approx((4, kl, 0))


def test_the_simulation_at_its_limits():
    def time(acceptance, guess):
        return simulate.simulate(
            simulate.Machine([3, 2, 1], 0, jitter=0), acceptance, spec=2, guess=guess, tokens=600
        )

    assert [time(0, "never"), time(1, "never"), time(0, "auto")] == [6, 3, 6]
    assert time(1, "auto") == pytest.approx(3 / 2, rel=0.01)  # the slowest stage, for two tokens


def test_text_stays_in_its_cell():
    lines = harness.markdown([["h"], ["a|b\n<i>[c](d)"]])
    assert list(lines) == ["| h |", "|---|", r"| a\|b &lt;i>[c]\(d) |"]


def test_a_record_keeps_the_rows_before_a_crash_and_names_no_host_or_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(socket, "gethostname", lambda: "orchard")
    (folder := tmp_path / "Ann Lee").mkdir()
    (folder / "m.gguf").touch()
    output, error = tmp_path / "my runs/record.json", f"orchard cannot read {folder}/m.gguf"
    report = harness.Report("bench.speed", str(output), [f"--model={folder}/m.gguf", "--output", str(output)])

    def table():
        yield ["Result", "Count"]
        yield [error, 3]
        raise RuntimeError

    report.update(engine=[{"error": error}])
    with pytest.raises(RuntimeError):
        report.show(table())
    record, redacted = json.loads(output.read_text()), "[host] cannot read [folder]/m.gguf"
    assert record["tables"] == [{"header": ["Result", "Count"], "rows": [[redacted, "3"]]}]
    assert record["engine"] == [{"error": redacted}] and record["format"] == "strata-jax speed"
    assert record["command"] == ["bench.speed", "--model=[folder]/m.gguf", "--output", "[folder]/record.json"]
    assert record["hardware"]["cpu"] in capsys.readouterr().out
    assert list(output.parent.iterdir()) == [output]


def test_each_phase_is_compared_with_the_peer_that_is_fastest_at_it():
    ours = peers.Arm(peers.OURS, "")
    rates = {ours: (60, 6), (peers.OURS, "other"): (99, 99), ("a", ""): (30, 1), ("b", ""): (10, 4)}
    runs = {peers.Arm(*arm): [peers.Rates(*each)] for arm, each in rates.items()}
    assert peers.against_the_fastest(runs, ours) == ["6.0", "4.0 (b)", "1.50", "60.0", "30.0 (a)", "2.00"]


@pytest.mark.parametrize(("version", "cuda"), [((0, 12, 1), 12), ((0, 12, 2), 13)])
def test_without_the_gpu_compiler_the_error_says_what_to_install(monkeypatch, version, cuda):
    monkeypatch.setattr(compiler.jax, "__version_info__", version)
    for plugin in ("jax_cuda12_plugin", "jax_cuda13_plugin"):
        monkeypatch.setitem(sys.modules, plugin, None)
    with pytest.raises(StrataError, match=rf"pip install --no-deps .*nvrtc.* jax-cuda{cuda}-plugin==\d"):
        compiler.use_plugin_as_compiler()


@pytest.mark.parametrize("card", ["H100", ""])
def test_llama_cpps_prefill_is_from_no_context_and_its_decoding_follows_the_prompt(tmp_path, card):
    tests = [
        {
            "gpu_info": card,
            "flash_attn": flash,
            "n_gen": new,
            "n_depth": depth,
            "samples_ts": [flash + new + depth],
        }
        for flash, new, depth in itertools.product((0, 1), (0, 10), (0, 100))
    ]
    program = tmp_path / "llama-bench"
    program.write_text(f"#!/bin/sh\necho '{json.dumps(tests, indent=1)}'")
    program.chmod(0o755)
    args = types.SimpleNamespace(
        llama_bench=program, prompt=100, decode=10, repeats=1, threads=2, host_experts=False
    )
    if card:
        assert list(gpu_speed._peer("model", args).values()) == [[(0, 110)], [(1, 111)]]
    else:
        with pytest.raises(StrataError, match="found no card"):
            gpu_speed._peer("model", args)
    program.write_text("#!/bin/sh\necho failed to load model >&2; exit 1")
    with pytest.raises(StrataError, match=r"failed to load model; .* CUDA"):
        gpu_speed._peer("model", args)


def test_an_error_within_a_stream_is_quoted(monkeypatch):
    class Reply(list):
        status = 200

    reply = Reply([b'data: {"error": {"message": "no slot"}}\n'])
    monkeypatch.setattr(servers, "request", lambda *_: contextlib.nullcontext(reply))
    with pytest.raises(StrataError, match="no slot"):
        servers.chat(0)
