import subprocess
import sys

import jax
import numpy as np
import pytest

from strata_jax.autodiff.forward import whole
from strata_jax.autodiff.kernels import Differentiable
from strata_jax.models.registry import read_model
from strata_jax.training import material
from strata_jax.training.head import as_mtp, predict
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import ROOT, command
from tests.support.heads import RECIPE, on_host, random_head
from tests.support.mtp import drafts


@pytest.mark.parametrize(
    "name", ["qwen4exp", "granitemoe"]
)  # several streams and a block of its own; neither
def test_the_engines_drafts_are_the_trained_functions(load, model, tmp_path, unoptimized, name):
    """On XLA's kernels, since the native ones quantize activations."""
    host, head = on_host(model(name)), tmp_path / "head.gguf"
    mtp = as_mtp(random_head(head, host), RECIPE)
    engine = load(name, mtp=head, draft="mtp", spec_min_p=0, kernels="xla", kv="f32")
    tokens = tiny.PROMPT[: 2 * RECIPE.window + 5].tolist()
    residuals = engine.hidden_states(tokens)[0]
    got, proposed = drafts(engine, tokens, 2)

    @jax.jit
    def trained(table_rows, residuals):
        rows, kernels, length = whole(len(residuals))[0], Differentiable(), len(residuals)
        hidden = host.head.connection(residuals, rows, kernels)[0]
        first = predict(mtp, table_rows[:length], hidden, kernels)[-1]
        chained = jax.numpy.concatenate([hidden[:-1], first[None], first[None]])
        both = predict(mtp, table_rows, chained, kernels)[-2:]
        return host.head.score(both, whole(2)[0], kernels)

    want = trained(host.tokens[[*tokens, proposed[0]]], residuals)
    np.testing.assert_allclose(got, want, atol=5e-4)
    assert proposed == want.argmax(axis=1).tolist()


def test_the_command_learns_from_text_and_resumes_after_a_kill(model, tmp_path):
    """On two stages, and a residual of several streams."""
    text, head = tmp_path / "text.txt", tmp_path / "head.gguf"
    text.write_text(" ".join(material.built_in()[:100]))
    flags = ["--model", model("quantized"), "--output", head, "--text", text, "--devices", 2, "--context", 64]
    argv = [sys.executable, "-m", "strata_jax.fit_draft", *map(str, flags)]
    with subprocess.Popen(argv, cwd=ROOT, stderr=subprocess.PIPE, text=True) as first:
        assert any("training on" in line and "cpu:1" in line for line in first.stderr)
        first.kill()
    status, out, err = command("strata_jax.fit_draft", *flags)
    assert status == 0 and "resuming from" in err and "first drafts are accepted" in out
    assert sorted(tmp_path.iterdir()) == [head, text]
    assert read_model(open_gguf(model("quantized")), open_gguf(head)).mtp
