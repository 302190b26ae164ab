"""Every CPU figure of docs/performance.md, one benchmark after another. The same command resumes a run."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.synthetic import stand_ins
from strata_jax import StrataError
from strata_jax.base.errors import unknown
from strata_jax.base.notices import say
from strata_jax.cli import flags

# In the folder of models. The files of Granite 3.1 1B-A400M are llama.cpp's, and the head is `fit-draft`'s.
_GIVEN = {
    "f16": "granite-F16.gguf",
    "q8": "granite-Q8_0.gguf",
    "q4": "granite-Q4_K_M.gguf",
    "iq3": "granite-IQ3_XXS.gguf",
    "head": "granite-head.gguf",
}
# These are written there if they are missing: each one's stand-in, its layers, and whether it has an MTP block.
_STAND_INS = {
    "flash": ("flash-next", 4, False),
    "flash_mtp": ("flash-next", 4, True),
    "flash_deeper": ("flash-next", 8, False),
    "narrow_granite": ("narrow-granite", None, False),
    "narrow_flash": ("narrow-flash-next", None, False),
    "gpt_oss": ("gpt-oss-20b", 6, False),
    "gemma": ("gemma-4-26b-a4b", 6, False),
    "glm": ("glm-4.7-flash", 6, False),
}
_LLAMA = "--llama-python {llama_python}"
_BOTH = f"{_LLAMA} --ik-bench {{ik_bench}}"
PARTS = {
    "speed": "speed {iq3} {q4} {q8} {flash} --repeats 3 " + _BOTH,
    "long": "speed {q4} --prompt 6144 --repeats 2 " + _BOTH,
    "families": "speed {gpt_oss} {gemma} {glm} --prompt 128 --decode 32 --repeats 3 " + _LLAMA,
    "narrow": "speed {narrow_granite} {narrow_flash} --prompt 16 --decode 256 " + _LLAMA,
    "narrow-alone": "speed {narrow_granite} {narrow_flash} --prompt 16 --decode 256 --threads 1 " + _LLAMA,
    "steps": "steps rows serial --model {flash} --repeats 3",
    "deeper": "steps serial --model {flash_deeper} --repeats 3",
    "granite-steps": "steps rows serial --model {q4} --repeats 3",
    "replayed": "steps --model {flash_mtp} --mtp {flash_mtp} --repeats 3 " + _LLAMA,
    "head": "drafts --model {q4} --mtp {head}",
    "drafts": "drafts suffix guess --model {q4} --repeats 2",
    "stages": "drafts prefill --model {q4} --repeats 1",
    "simulated": "simulate",
    "requests": "requests streams prefix --model {q4} --repeats 2",
    "serving": "serving --model {q4} --repeats 2 --llama-server {llama_server} --ik-server {ik_server}",
    "neighbours": "neighbours --model {q4} --seconds 4",
    **{f"quality-{q}": f"quality --model {{{q}}} --reference {{f16}} {_LLAMA}" for q in ("iq3", "q4", "q8")},
    "conditions": "conditions start memory busy context slots --model {q4} " + _LLAMA,
    "expert-cache": "expert_cache --model {q4}",
    "disk-dropped": "disk dropped {flash} " + _LLAMA,
    "disk-steady": "disk steady {q8} --repeats 2 " + _LLAMA,
    "disk-cold": "disk cold {flash} --repeats 3",
    "gradient": "gradient --model {q4} --repeats 2",
    "hosts": "hosts",
    "kernels": "kernels --repeats 5 --megabytes 192",
}


def _files(folder: Path, lines: str) -> dict[str, Path]:
    """Find the models that some commands name, and write the stand-ins among them."""
    files = {key: folder / name for key, name in _GIVEN.items() if f"{{{key}}}" in lines}
    if missing := [path.name for path in files.values() if not path.exists()]:
        raise StrataError(f"{folder} lacks {', '.join(missing)}; docs/benchmarks.md says how to make them")
    for key, (name, layers, mtp) in _STAND_INS.items():
        files[key] = folder / f"{name}{f'-{layers}' if layers else ''}{'-mtp' if mtp else ''}.gguf"
        if f"{{{key}}}" in lines and not files[key].exists():
            say(f"writing {files[key]}")
            stand_ins.write(name, files[key], layers, mtp=mtp)
    return files


def _main(args: Any) -> None:
    if strange := [part for part in args.parts if part not in PARTS]:
        raise unknown("part", strange[0], PARTS)
    output = Path(args.output)
    due = [part for part in args.parts or PARTS if not (output / f"{part}.json").exists()]
    lines = " ".join(PARTS[part] for part in due)
    for peer in ("llama_python", "ik_bench", "llama_server", "ik_server"):
        if f"{{{peer}}}" in lines and not getattr(args, peer):
            raise StrataError(f"these parts need --{peer.replace('_', '-')}")
    values = vars(args) | _files(Path(args.models), lines)
    output.mkdir(parents=True, exist_ok=True)
    for part in due:
        module, *words = (word.format_map(values) for word in PARTS[part].split())
        unfinished = output / f"{part}.unfinished.json"
        print(f"\n## {part}\n", flush=True)
        if subprocess.run(
            [sys.executable, "-m", f"bench.{module}", *words, "--output", unfinished]
        ).returncode:
            raise StrataError(f"the part {part} failed")
        unfinished.rename(output / f"{part}.json")


if __name__ == "__main__":
    parser = flags.Parser("bench.performance", __doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument(
        "--models", metavar="FOLDER", required=True, help="has Granite's files, and gets stand-ins"
    )
    parser.add_argument("--output", metavar="FOLDER", required=True, help="for each part's record")
    parser.add_argument("--llama-python", metavar="PATH", help="a Python with llama-cpp-python")
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's llama-server")
    parser.add_argument("--ik-bench", metavar="PATH", help="ik_llama.cpp's llama-bench")
    parser.add_argument("--ik-server", metavar="PATH", help="ik_llama.cpp's llama-server")
    flags.run(_main, parser)
