"""llama.cpp in a process of its own, which may be another Python with llama-cpp-python and NumPy alone.

Run as a script, this is that process: it answers each JSON line on standard input with one.
"""

import json
import re
import subprocess
import sys
import time
from typing import Any


class Peer:
    def __init__(self, python: str, model: str, **settings: Any) -> None:
        command = [python, "-P", __file__, json.dumps({"model_path": model} | settings)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, **request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            sys.exit("llama.cpp stopped; does --llama_python have llama-cpp-python?")
        return json.loads(line)

    def close(self) -> None:
        self._process.communicate()


def _serve(settings: dict[str, Any]) -> None:
    import llama_cpp
    import numpy as np

    model = llama_cpp.Llama(verbose=False, **settings)
    for line in sys.stdin:
        request = json.loads(line)
        if "features" in request:
            features = llama_cpp.llama_print_system_info().decode()
            print(json.dumps(", ".join(re.findall(r"(\w+) = 1", features))), flush=True)
            continue
        model.reset()
        began = time.perf_counter()
        model.eval(request["prompt"])  # the low-level call, so that no Python sampling is timed
        middle = time.perf_counter()
        for token in request.get("then", []):
            model.eval([token])
        rates = (
            len(request["prompt"]) / (middle - began),
            len(request.get("then", [])) / (time.perf_counter() - middle),
        )
        if "save_logits" in request:
            np.save(request["save_logits"], model.scores[: len(request["prompt"])])
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
