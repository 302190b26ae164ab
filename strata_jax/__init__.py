"""Quantized mixture-of-experts GGUF models, larger than any one device, in JAX.

The names here and the commands, which `strata-jax --help` lists, are the public interface. Everything in the
subpackages is internal. Importing the package starts no JAX backend.
"""

from strata_jax.api.chat import Chat
from strata_jax.api.inspection import Routing
from strata_jax.api.interventions import Ablate, Steer
from strata_jax.api.result import Result, Step
from strata_jax.autodiff.forward import forward
from strata_jax.autodiff.params import Params
from strata_jax.base.errors import StrataError
from strata_jax.base.version import VERSION as _VERSION
from strata_jax.config import Config
from strata_jax.drafting.drafters import Drafter
from strata_jax.engine import Engine, load
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.planning.plan import Plan
from strata_jax.planning.profile import ExpertProfile, ProfileComparison
from strata_jax.runtime.timeline import Timeline
from strata_jax.text.tokenizer import Tokenizer

__version__ = _VERSION
__all__ = [
    "Ablate",
    "Chat",
    "Config",
    "Drafter",
    "Engine",
    "ExpertProfile",
    "Params",
    "Plan",
    "ProfileComparison",
    "QuantizedArray",
    "Result",
    "Routing",
    "Steer",
    "Step",
    "StrataError",
    "Timeline",
    "Tokenizer",
    "forward",
    "load",
]
