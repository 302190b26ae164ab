"""Which family a chat template belongs to."""

from strata_jax.text.calls.gemma import Gemma
from strata_jax.text.calls.glm import Glm
from strata_jax.text.calls.granite import Granite
from strata_jax.text.calls.harmony import Harmony
from strata_jax.text.calls.hermes import Hermes
from strata_jax.text.calls.qwen_xml import QwenXml
from strata_jax.text.calls.syntax import Syntax

_SYNTAXES = (QwenXml(), Granite(), Hermes(), Glm(), Gemma(), Harmony())  # the first that fits


def syntax_of(template: str) -> Syntax | None:
    return next((syntax for syntax in _SYNTAXES if syntax.fits(template)), None)
