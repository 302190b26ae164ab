"""Seeded fuzzing of our parsers. A case must end in success or StrataError, quickly and in little memory.

`test_fuzz.py` runs a few cases of each target. For many: `python -m tests.support.fuzz CASES [TARGET ...]`.
"""

import collections
import copy
import json
import random
import shutil
import signal
import struct
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import safetensors.numpy

from tests.support.common import DATA, ROOT, SMALL  # isort: skip (it sets JAX up)
import strata_jax
from bench.study.plan import read_plan
from bench.study.record import HASHES, Record
from strata_jax import Config, ExpertProfile, StrataError, Tokenizer
from strata_jax.models.registry import read_model
from strata_jax.planning.planner import StageResources, make_plan
from strata_jax.text.template import ChatTemplate
from strata_jax.weights.checkpoint import write_checkpoint
from strata_jax.weights.locate import open_model
from strata_jax.weights.model_file import ModelFile
from tests.support import tiny
from tests.support.saves import as_if_saved_here, manifest_of

MOST_BYTES = 64 << 20
HANG_S = 120

INTEGERS = [0, 1, 2, 3, 7, 31, 32, 33, 255, 256, 9999]
INTEGERS += [2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 1e-45, 3e38, 1e308, float("inf"), float("nan")]
TEXTS = ["", " ", "a", "a b", "1", "auto", "none", "../x", "/", "\0", "\n", "雪"]
TEXTS += ["x" * 300, "{{", "{% for %}"]
WORDS = [*"[]{}:,-&*!|>'\"#%?\t\n\r\0", "\n  ", ": ", "- ", "---\n", "&a ", "*a", "<<: "]
WORDS += ["[" * 2000, "9" * 5000, "1e999", "\\ud800"]


def gguf_value(rng):
    kind = rng.choice([INTEGERS, [-1, -(2**63)], FLOATS, TEXTS, [True, False]])
    if rng.random() < 0.6:
        return rng.choice(kind)
    return rng.choices(kind, k=rng.choice([0, 1, 2, 5, tiny.VOCABULARY]))


def json_value(rng):
    odd = [None, {}, {"a": 1}, [[]], [None], [1, "a"], 10**400, "\ud800", [{"role": 1}]]
    return gguf_value(rng) if rng.random() < 0.75 else copy.deepcopy(rng.choice(odd))


def changed_bytes(rng, data, end=None):
    """A few changes before `end`."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(end or len(data), len(data)) or 1)
        match rng.randrange(6):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                data[at : at + 4] = struct.pack("<I", rng.choice([*INTEGERS, *range(14)]) % 2**32)
            case 2:
                data[at : at + 8] = struct.pack("<Q", rng.choice(INTEGERS))
            case 3:
                del data[at : at + rng.choice([1, 2, 8, 100, len(data)])]
            case 4:
                data[at:at] = rng.choice(WORDS + TEXTS).encode()
            case 5:
                data[at:at] = data[rng.randrange(len(data) or 1) :][: rng.randrange(200)]
    return bytes(data)


def changed_tree(rng, tree, value=json_value):
    """One field is replaced, nudged, removed, or given the value of its neighbour."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    tree, key = copy.copy(tree), rng.choice(keys)
    old, how = tree[key], rng.random()
    if isinstance(old, dict | list) and old and how < 0.8 and value is json_value:
        tree[key] = changed_tree(rng, old)
    elif type(old) is int and how < 0.4:
        tree[key] = rng.choice([old - 1, old + 1, old * 2, old // 2])
    elif isinstance(old, list) and old and how < 0.4:
        tree[key] = rng.choice([old[1:], old * 2, old[::-1], rng.choices(old, k=len(old))])
    elif rng.random() < 0.15:
        del tree[key]
    else:
        tree[key] = tree[rng.choice(keys)] if rng.random() < 0.2 else value(rng)
    return tree


def changed_json(rng, data):
    if rng.random() < 0.2:
        return changed_bytes(rng, data)
    return json.dumps(changed_tree(rng, json.loads(data))).encode()


def use(file):
    """All that a load does before it places weights."""
    model, tokenizer = read_model(file), Tokenizer(file.metadata)
    ChatTemplate(file.metadata.get("tokenizer.chat_template"), tokenizer).encode(
        [{"role": "user", "content": "the hi"}]
    )
    make_plan(model, Config(**SMALL, devices=1), [StageResources(1 << 30, 1.0)])


def rewriting(files, change, then):
    """A case that changes one of the files. The next case starts from the originals."""
    originals = {file: file.read_bytes() for file in files}

    def case(rng):
        file = rng.choice(files)
        file.write_bytes(change(rng, originals[file]))
        try:
            then(file)
        finally:
            file.write_bytes(originals[file])

    return case


def gguf_header(folder):
    path = tiny.build(folder / "m.gguf", "qwen4exp")
    end = path.stat().st_size - sum(tensor.nbytes for tensor in open_model(str(path)).tensors.values())
    return rewriting(
        [path], lambda rng, data: changed_bytes(rng, data, end), lambda _: use(open_model(str(path)))
    )


def gguf_metadata(folder):
    files = [open_model(str(tiny.build(folder / f"{name}.gguf", name))) for name in tiny.SHAPES]
    optional = "rope.scaling.type rope.scaling.factor attention.scale attention.recurrent_layers nextn_predict_layers"

    def case(rng):
        file = rng.choice(files)
        metadata = changed_tree(rng, file.metadata, gguf_value)
        if rng.random() < 0.2:
            value, key = gguf_value(rng), rng.choice(optional.split())
            metadata[f"{file.metadata['general.architecture']}.{key}"] = value
        use(ModelFile(file.path, metadata, file.tensors))

    return case


def changed_yaml(rng, data):
    if rng.random() < 0.5:
        return changed_bytes(rng, data)
    key = rng.choice([*Config().to_dict(), "arms", "keys", "lengths", "options", "config", "scaled"])
    kept = [line for line in data.splitlines() if not line.startswith(f"{key}:".encode())]
    return b"\n".join([*kept, f"{key}: {json.dumps(json_value(rng))}".encode()])


def config(folder):
    files = [Path(shutil.copy(file, folder)) for file in sorted(ROOT.glob("configs/*.yaml"))]
    return rewriting(files, changed_yaml, Config.read)


def study_plan(folder):
    files = [Path(shutil.copy(file, folder)) for file in sorted(ROOT.glob("bench/plans/*.yaml"))]
    return rewriting(files, changed_yaml, lambda file: read_plan(str(file), scaled=True, overrides={}))


def profile(folder):
    return rewriting(
        [Path(shutil.copy(DATA / "version1/profile.json", folder))], changed_json, ExpertProfile.read
    )


def checkpoint(folder):
    write_checkpoint(open_model(str(tiny.build(folder / "m.gguf", "llama"))), folder / "c")
    return rewriting([folder / "c/model.json"], changed_json, lambda file: use(open_model(str(file.parent))))


def conversation(folder):
    """What opens must also go on, and be saved again."""
    engine = strata_jax.load(tiny.build(folder / "m.gguf", "qwen4exp"), kv="f32", **SMALL)
    newest = as_if_saved_here(engine, folder / "v4")
    manifest = json.dumps(manifest_of(newest)).encode()
    earlier = [shutil.copytree(DATA / f"version{n}/conversation", folder / f"v{n}") for n in (1, 2, 3)]

    def change(rng, data):
        if data != original:
            return changed_json(rng, data)
        if rng.random() < 1 / 3:
            return changed_bytes(rng, data, end=8 + int.from_bytes(data[:8], "little"))
        text = changed_json(rng, manifest).decode(errors="replace")
        return safetensors.numpy.save(safetensors.numpy.load(data), {"manifest": text})

    def go_on(file):
        chat = engine.load_chat(file if file == newest else file.parent)
        chat.save(folder / "again")
        chat.send("c", max_tokens=1)

    original = newest.read_bytes()
    go_on(newest)  # it compiles
    return rewriting([newest] * 3 + [save / "conversation.json" for save in earlier], change, go_on)


def study_record(folder):
    record = Record(shutil.copytree(ROOT / "bench/results/pipeline-cpu", folder / "record"))
    hashes = (record.folder / HASHES).read_bytes()

    def verify(file):
        if file.name != HASHES:
            (record.folder / HASHES).write_text(json.dumps(record.hashes()))
        try:
            Record(record.folder).verify()
        finally:
            (record.folder / HASHES).write_bytes(hashes)

    return rewriting(
        [*sorted(record.folder.glob("*.json")), record.folder / "starts/0000.json"], changed_json, verify
    )


TARGETS = {
    target.__name__: target
    for target in (
        gguf_header,
        gguf_metadata,
        config,
        profile,
        checkpoint,
        conversation,
        study_plan,
        study_record,
    )
}


def _hang(*_):
    raise TimeoutError(f"a case has run for {HANG_S} s")


def outcomes(target, folder, seeds):
    """Each seed, with `accepted`, `refused` or the exception that it must not have raised."""
    case, handler = TARGETS[target](folder), signal.signal(signal.SIGALRM, _hang)
    tracemalloc.start()  # it sees NumPy's arrays too, even those that are never touched
    try:
        for seed in seeds:
            signal.alarm(HANG_S)
            tracemalloc.clear_traces()
            try:
                case(random.Random(seed))
                outcome = "accepted"
            except StrataError:
                outcome = "refused"
            except BaseException as error:  # a panic in Rust is no Exception
                if isinstance(error, KeyboardInterrupt):
                    raise
                outcome = error
            peak = tracemalloc.get_traced_memory()[1]
            if peak > MOST_BYTES:
                outcome = MemoryError(f"it took {peak:,} bytes")
            yield seed, outcome
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
        tracemalloc.stop()


def main(cases, *targets):
    counts = collections.Counter()
    for target in targets or TARGETS:
        began, own = time.monotonic(), collections.Counter()
        with tempfile.TemporaryDirectory() as folder:
            for seed, outcome in outcomes(target, Path(folder), range(int(cases))):
                own[outcome if isinstance(outcome, str) else "failed"] += 1
                if not isinstance(outcome, str):
                    print(f"{target}, seed {seed}: {outcome!r:.200}", flush=True)
        print(f"{target}: {dict(own)} in {time.monotonic() - began:.0f} s", flush=True)
        counts += own
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
