"""Generate, stream and chat. Usage: python examples/quick_start.py [MODEL]"""

import sys

import strata_jax

with strata_jax.load(*sys.argv[1:2]) as engine:
    result = engine.generate("What is the capital of France?", max_tokens=32)
    print(result.text, f"({result.timings.decode_tok_s:.0f} tok/s)")

    for step in engine.stream("Name three rivers.", max_tokens=48, temperature=0.7, seed=1):
        print(step.text, end="", flush=True)
    print()

    chat = engine.chat("Answer in one sentence.", max_tokens=48)
    for question in ("Who wrote Hamlet?", "In which century?"):
        answer = chat.send(question)
        print(answer.text, f"({answer.reused_tokens} tokens reused)")
