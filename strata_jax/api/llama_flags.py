"""llama.cpp's flags: those that mean the same as one of ours, and what to use in place of the others."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from strata_jax.api.options import MAX_COUNT
from strata_jax.base.config import MAX_TOKENS
from strata_jax.weights.names import HUB

T = TypeVar("T")


class Alias(NamedTuple):
    flag: str
    translate: Callable[[str], str] = str  # llama.cpp's value, as ours


def _reading(special: Mapping[str, object]) -> Callable[[str], str]:
    return lambda value: str(special.get(value, value))


def _in_hub(repository: str) -> str:
    return repository if "://" in repository else HUB + repository


def _by_name(rows: Mapping[str, T]) -> dict[str, T]:
    return {name: row for names, row in rows.items() for name in names.split()}


# The help shows the first name of each.
_ALIASES = {
    "-m": Alias("--model"),
    "-hf -hfr --hf-repo": Alias("--model", _in_hub),
    "-p": Alias("--prompt"),
    "-f --file": Alias("--prompt-file"),
    "-sys --system-prompt": Alias("--system"),
    "-n --predict --n-predict": Alias("--max-tokens", _reading({"-1": MAX_COUNT, "-2": MAX_COUNT})),
    "-c --ctx-size": Alias("--context", _reading({"0": MAX_TOKENS})),  # it is cut to the model's own
    "-t --threads": Alias("--cpu-workers", _reading({"-1": "auto", "0": "auto"})),
    "-s": Alias("--seed"),
    "--temp": Alias("--temperature"),
    "--repeat-penalty": Alias("--repetition-penalty"),
}
ALIASES = _by_name(_ALIASES)

ADVICE = _by_name(
    {
        "-ngl --gpu-layers --n-gpu-layers": (
            "every layer goes to the GPUs, with as many experts as fit; "
            "--expert-cache N keeps fewer there, and --platform cpu uses no GPU"
        ),
        "-cmoe --cpu-moe": "use --expert-cache 0",
        "-ncmoe --n-cpu-moe -ot --override-tensor": (
            "the CPU takes the experts that do not fit; --expert-cache N keeps N experts on the GPUs"
        ),
        "-dev --device -mg --main-gpu": "use --devices, with a count or with ids such as 0,2",
        "-ts --tensor-split": "use --split, with the first layer of each later GPU, such as 19,37",
        "-sm --split-mode": "layers are split by default; --expert-shards N splits each layer's experts",
        "-fit --fit -fitt --fit-target": "weights are fitted to free memory; --device-memory sets less",
        "-b --batch-size -ub --ubatch-size": "use --prefill-chunk",
        "-tb --threads-batch": "prompts and answers share the threads of --cpu-workers",
        "-np --parallel": "use --slots",
        "-cram --cache-ram": "use --prefix-cache, with a size such as 2GiB",
        "-ctk --cache-type-k -ctv --cache-type-v": "use --kv, with int8 (the default), f16 or f32",
        "-fa --flash-attn": "leave it out, since the attention kernels need no switch",
        "--mmap --no-mmap --mlock": "leave it out, since files are always mapped; --repack copies weights to RAM",
        "-nr --no-repack": "use --repack 0",
        "--jinja": "leave it out, since the model's Jinja template is the default",
        "-cnv --conversation -i --interactive": "use the command strata-jax chat",
        "-no-cnv --no-conversation -st --single-turn": "generate answers once, and --raw skips the template",
        "-hff --hf-file": "use --model hf://org/repo/file.gguf",
        "-hft --hf-token": "set the variable HF_TOKEN",
        "-md --model-draft --spec-draft-model": "use --mtp, with an MTP file or a head from strata-jax fit-draft",
        "--spec-type": "use --draft, with auto (the default), mtp, suffix or none",
        "--spec-draft-n-max --draft-max": "use --spec, with one more than the number of drafts",
        "--spec-draft-p-min --draft-p-min": "use --spec-min-p",
        "-r --reverse-prompt": "use --stop",
        "--repeat-last-n": "leave it out, since the repetition penalty covers the whole sequence",
        "--grammar-file": "use --grammar, with the file's text",
        "-j": "use --json-schema",
        "-rea --reasoning": "use --thinking or --no-thinking",
        "--reasoning-budget": "use --thinking-budget",
        "--chat-template-kwargs": "use --template-args",
        "-a --alias": "use the server's --model-name",
    }
)


def meaning(name: str) -> Alias:
    """Of a name with or without its hyphens, such as `temp`. One that is not llama.cpp's stands for itself."""
    by_bare_name = {flag.lstrip("-"): alias for flag, alias in ALIASES.items()}
    return by_bare_name.get(name.lstrip("-").lower().replace("_", "-"), Alias(name))


def shown_with(flag: str) -> list[str]:
    return [names.split()[0] for names, alias in _ALIASES.items() if alias.flag == flag]
