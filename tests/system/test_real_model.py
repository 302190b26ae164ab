"""Real clients and real weights: the default model, Granite 3.1 1B-A400M Instruct, from the hub.

`STRATA_JAX_TEST_GRANITE` may name a GGUF of it, which saves the download of 2.7 GB.
"""

import json
import os
import shutil
import subprocess

import jsonschema
import numpy as np
import pytest

import strata_jax
from tests.support.families import function
from tests.support.served import TOOL_LOOPS, serving

WEATHER = function("get_weather", ["city"], city={"type": "string"})
WEATHER["function"]["description"] = "Get the current weather in a city"
REVIEW = {
    "type": "object",
    "properties": {
        "product": {"type": "string"},
        "sentiment": {"enum": ["positive", "negative", "mixed"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["product", "sentiment", "stars"],
    "additionalProperties": False,
}
PRODUCTS = ["kettle", "tent", "laptop", "bicycle"]
VERDICTS = ["I love it. Five stars.", 'It broke on day one, so much for "quality".', "Cheap, but noisy: 3/5."]
QUESTIONS = [
    ("Is the sky blue?", ["Yes.", "No.", "The sky is blue."], 0),  # an end token comes next
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"], 0),
    ("Water freezes at zero degrees", ["Fahrenheit", "Celsius", "north"], 1),
    ("A spider has this many legs:", ["two", "five", "eight"], 2),
    ("The opposite of hot is", ["cold", "warm", "tall"], 0),
    ("Bees make", ["milk", "honey", "steel"], 1),
    ("The author of Hamlet is", ["Homer", "Jane Austen", "William Shakespeare"], 2),
]


@pytest.fixture(scope="module")
def server():
    model = os.environ.get("STRATA_JAX_TEST_GRANITE") or strata_jax.Config().model
    with strata_jax.load(model, devices=1, context=2048) as engine, serving(engine) as clients:
        yield clients


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", TOOL_LOOPS)
def test_a_tool_loop(server, protocol, stream):
    def run(name, arguments):
        calls.append((name, arguments))
        assert len(calls) < 3
        return '{"temperature": 17, "sky": "cloudy"}'

    calls = []
    answer = TOOL_LOOPS[protocol](server, [WEATHER], "What is the weather in Paris?", run, stream)
    assert calls == [("get_weather", {"city": "Paris"})] and "17" in answer


def test_twelve_extractions(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "review", "schema": REVIEW}}
    reviews = [f"I bought a {thing}. {verdict}" for thing in PRODUCTS for verdict in VERDICTS]
    for seed, text in enumerate(reviews):
        messages = [
            {"role": "user", "content": f"Extract the product, sentiment and stars as JSON.\n\n{text}"}
        ]
        reply = server.openai.chat.completions.create(
            model="m", messages=messages, response_format=wanted, seed=seed
        )
        jsonschema.validate(json.loads(reply.choices[0].message.content), REVIEW)


def test_lm_eval_agrees_with_logprobs(server, tmp_path):
    if not (command := shutil.which("lm_eval")):
        pytest.skip("needs lm-eval[api]")
    documents = (dict(zip(["question", "choices", "label"], each, strict=True)) for each in QUESTIONS)
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, documents)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    model = f"model=m,base_url={server.url}/v1/completions,tokenizer_backend=remote"
    flags = [
        "--model=local-completions",
        "--batch_size=4",
        "--tasks=quiz",
        "--include_path=.",
        "--log_samples",
        "--output_path=out",
    ]
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "*"}
    subprocess.run(
        [command, *flags, "--model_args", model], cwd=tmp_path, env=os.environ | offline, check=True
    )
    samples = next(tmp_path.glob("out/*/samples_quiz*.jsonl")).read_text().splitlines()
    engine, differences = server.engine, []
    for sample in map(json.loads, samples):
        question = sample["doc"]["question"]
        for choice, (score, is_greedy) in zip(
            sample["doc"]["choices"], sample["filtered_resps"], strict=True
        ):
            ids = engine.tokenizer.encode(f"{question} {choice}")
            start = len(engine.tokenizer.encode(question))
            differences.append(float(score) - np.asarray(engine.logprobs(ids), float)[start - 1 :].sum())
            assert str(is_greedy) == str(engine.logits(ids)[start - 1 : -1].argmax(1).tolist() == ids[start:])
    assert len(differences) == 3 * len(QUESTIONS) and np.abs(differences).max() < 1e-9
