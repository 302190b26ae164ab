import subprocess
import sys

from strata_jax.models.registry import read_model
from strata_jax.training import material
from strata_jax.weights.model_file import open_gguf
from tests.support.common import ROOT, command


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
