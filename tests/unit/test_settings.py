"""The spellings that settings take, and the line that a bad one gives."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

from strata_jax import Config, StrataError
from strata_jax.api.options import Options
from strata_jax.base.errors import brief

SIZE = "a size with a unit, such as 8GiB or 8GB"
STOPS = "a string that is not empty, of up to 4096 characters, or a list of up to 64"


def given(name, value):
    kind = Config if hasattr(Config, name) else Options
    return getattr(kind(**{name: value}), name)


@pytest.mark.parametrize(
    ("name", "value", "clean"),
    [
        ("context", " +1_024.0 ", 1024),
        ("context", np.int16(10), 10),
        ("seed", np.uint64(2**64 - 1), 2**64 - 1),
        ("seed", str(2**64 - 1), 2**64 - 1),
        ("top_p", np.float32(0.1), float(np.float32(0.1))),
        ("temperature", 1, 1.0),
        ("strict", np.True_, True),
        ("thinking", "Off", False),
        ("thinking", "~", None),
        ("kv", " F16", "f16"),
        ("adapt", None, "off"),
        ("draft", False, "none"),
        ("mtp", Path("a b"), "a b"),
        ("devices", np.array([1]), (1,)),
        ("split", "(4,)", (4,)),
        ("split", "", ()),
        ("device_memory", 4096, 4096),
        ("repack", " AUTO", "auto"),
        *(("repack", nothing, 0) for nothing in (0, "0", "0 GiB", "off", False)),
        ("repack", 4096, 4096),
        ("repack", "1.5k", 1500),
        ("repack", "1.5gb", 1_500_000_000),
        ("stop", "a,b", ("a,b",)),
        ("stop", None, ()),
    ],
)
def test_a_spelling_becomes_the_plain_value(name, value, clean):
    assert (result := given(name, value)) == clean and type(result) is type(clean)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("spec", True, "an integer from 1 to 8"),
        ("spec", np.True_, "an integer from 1 to 8"),
        ("top_p", True, "a number from 0 to 1"),
        ("top_p", float("nan"), "a number from 0 to 1"),
        ("raw", "maybe", "true or false"),
        ("kv", None, "int8, f16 or f32"),
        ("kv", "\udcff", "int8, f16 or f32"),
        ("draft", len, "auto, mtp, suffix or none"),
        ("expert_cache", -1, "auto or all, or an integer from 0 to 16777216"),
        ("devices", 0, "auto, or an integer from 1 to 64"),
        ("devices", "64,x", "auto, or a list, each item an integer from 0 to 63"),
        ("devices", [], "auto, or a list that is not empty"),
        *(("device_memory", bad, f"auto, or {SIZE}") for bad in ("4096", "0GB")),
        *(("repack", bad, f"auto, or 0, or {SIZE}") for bad in ("lots", "8", "0.5", "1GB 5MB", -1, True)),
        ("stop", [b"a"], STOPS),
        ("stop", ["a"] * 65, STOPS),
        ("logits_processor", "f", "a function of (token_ids, logits)"),
    ],
)
def test_a_bad_value_says_what_was_expected(name, value, expected):
    with pytest.raises(StrataError) as raised:
        given(name, value)
    assert str(raised.value) == f"{name} must be {expected}, not {brief(value)}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", "nan"),
        ("top_p", 1.5),
        ("max_tokens", 1.5),
        ("stop", ""),
        ("seed", -2),
    ],
)
def test_an_option_out_of_its_range_is_named(name, value):
    with pytest.raises(StrataError, match=f"^{name} must be"):
        given(name, value)


def test_objects_are_kept():
    class Suffix:
        propose = __call__ = len

        def __str__(self):
            return "suffix"

    own = Suffix()
    assert Config(draft=own).replace(spec=2).draft is own
    assert Options(logits_processor=own).replace(seed=1).logits_processor is own


def test_names():
    assert Options(seed=3).replace(**{"Top-K": "5"}) == Options(seed=3, top_k=5)
    with pytest.raises(StrataError, match="unknown option 'topk'; did you mean 'top_k'"):
        Options().replace(topk=5)
    with pytest.raises(TypeError, match="contxt"):
        Config(contxt=5)


def test_a_config_is_an_ordinary_dataclass():
    config = dataclasses.replace(Config(split="4"), devices="2")
    assert {pickle.loads(pickle.dumps(config))} == {Config(**dataclasses.asdict(config))} == {config}
    assert (config.devices, config.context) == (2, Config.context)
