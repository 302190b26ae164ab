"""Quantized mixture-of-experts GGUF models, larger than any one device, in JAX.

The names here and the commands, which `strata-jax --help` lists, are the public interface. Everything in the
subpackages is internal. A name is imported on its first use, so importing the package does not even import JAX.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_MODULE_OF = {
    "Ablate": "api.interventions",
    "Chat": "api.chat",
    "Config": "config",
    "Drafter": "drafting.drafters",
    "Engine": "engine",
    "ExpertProfile": "planning.profile",
    "Params": "models.params",
    "Plan": "planning.plan",
    "ProfileComparison": "planning.profile",
    "QuantizedArray": "kernels.quantized",
    "Result": "api.result",
    "Routing": "api.inspection",
    "Steer": "api.interventions",
    "Step": "api.result",
    "StrataError": "base.errors",
    "Timeline": "runtime.timeline",
    "Tokenizer": "text.tokenizer",
    "forward": "autodiff.forward",
    "load": "engine",
}

if TYPE_CHECKING:
    from strata_jax.api.chat import Chat as Chat
    from strata_jax.api.inspection import Routing as Routing
    from strata_jax.api.interventions import Ablate as Ablate
    from strata_jax.api.interventions import Steer as Steer
    from strata_jax.api.result import Result as Result
    from strata_jax.api.result import Step as Step
    from strata_jax.autodiff.forward import forward as forward
    from strata_jax.base.errors import StrataError as StrataError
    from strata_jax.config import Config as Config
    from strata_jax.drafting.drafters import Drafter as Drafter
    from strata_jax.engine import Engine as Engine
    from strata_jax.engine import load as load
    from strata_jax.kernels.quantized import QuantizedArray as QuantizedArray
    from strata_jax.models.params import Params as Params
    from strata_jax.planning.plan import Plan as Plan
    from strata_jax.planning.profile import ExpertProfile as ExpertProfile
    from strata_jax.planning.profile import ProfileComparison as ProfileComparison
    from strata_jax.runtime.timeline import Timeline as Timeline
    from strata_jax.text.tokenizer import Tokenizer as Tokenizer
else:  # hidden from type checkers, which would take any misspelled name for one of these
    __all__ = list(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
