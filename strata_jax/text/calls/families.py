"""Which family a chat template belongs to."""

from strata_jax.text.calls.gemma import GemmaCalls
from strata_jax.text.calls.glm import GlmCalls
from strata_jax.text.calls.granite import GraniteCalls
from strata_jax.text.calls.harmony import HarmonyCalls
from strata_jax.text.calls.hermes import HermesCalls
from strata_jax.text.calls.qwen_xml import QwenXmlCalls
from strata_jax.text.calls.syntax import Syntax

_SYNTAXES = (
    QwenXmlCalls(),
    GraniteCalls(),
    HermesCalls(),
    GlmCalls(),
    GemmaCalls(),
    HarmonyCalls(),
)  # the first that fits


def syntax_of(template: str) -> Syntax | None:
    return next((syntax for syntax in _SYNTAXES if syntax.fits(template)), None)
