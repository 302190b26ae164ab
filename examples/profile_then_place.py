"""Keep the experts that your own prompts use. Usage: python examples/profile_then_place.py [MODEL]"""

import sys
import tempfile

import strata_jax

model = sys.argv[1] if sys.argv[1:] else None
with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/profile.json"
    with strata_jax.load(model) as engine:
        profile = engine.profile(
            ["Write a Python function that sorts words.", "What is a Python set?"], max_tokens=48
        )
        profile.save(path)
        quarter = engine.plan.experts // 4

    for name, chosen in [("no profile", None), ("profile", path)]:
        with strata_jax.load(model, expert_cache=quarter, expert_profile=chosen) as engine:
            counters = engine.generate("Write a Python function that counts vowels.", max_tokens=48).counters
        print(f"{name}: {counters.expert_hits / (counters.expert_hits + counters.expert_misses):.0%} hits")
