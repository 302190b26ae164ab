import pytest

from tests.support import fuzz

CASES = dict.fromkeys(fuzz.TARGETS, 30) | {
    "gguf_header": 100,
    "conversation": 15,
    "study_plan": 100,
    "study_record": 10,
}


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_a_parser_accepts_or_refuses(tmp_path, target):
    outcomes = dict(fuzz.outcomes(target, tmp_path, range(CASES[target])))
    for seed, outcome in outcomes.items():
        if isinstance(outcome, BaseException):
            outcome.add_note(f"with the seed {seed}")
            raise outcome
    assert set(outcomes.values()) == {"accepted", "refused"}
