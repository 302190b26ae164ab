"""The commands' flags, made from the settings; and their errors, as one line."""

import argparse
import collections
import dataclasses
import difflib
import importlib.util
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from absl import app, flags, logging
from absl.flags import argparse_flags

from strata_jax import __version__
from strata_jax.api.options import MAX_COUNT
from strata_jax.base.display import PROGRAM, section
from strata_jax.base.errors import StrataError, brief, for_stream
from strata_jax.base.notices import say, show_traceback
from strata_jax.base.settings import Boolean, MaybeBoolean, is_truth_value, parse
from strata_jax.config import MAX_TOKENS, Config, as_config, shipped_files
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


# Rewriting a command line so that argparse sees one spelling of each flag, with its value attached.
#
# Given short flags of its own, argparse would read `-ngl` as `-n gl`, and the prompt "-more text" as `-m`.

_END_OF_FLAGS = "--"
_WITH_DIGITS = re.compile(r"(-[a-z])(\d+)")  # -n32
_WITH_ANY_VALUE = re.compile(r"(--?[a-z][\w-]*)(?:=(.*))?", re.IGNORECASE | re.DOTALL)  # --top-k, --top-k=5
_MODEL = re.compile(r"hf://\S+|\S+\.gguf", re.IGNORECASE)
_LONGEST_SHORT = len("-xyz")  # of llama.cpp's short flags, which are near to any word
_NEAR = 0.8  # by difflib's default, unrelated flags are near


class _Flag(NamedTuple):
    name: str
    value: str | None


def _as_flag(word: str) -> _Flag | None:
    match = _WITH_DIGITS.fullmatch(word) or _WITH_ANY_VALUE.fullmatch(word)
    return _Flag(*match.groups()) if match else None


def _key(name: str) -> str:
    """`--no-pipeline` and `--nopipeline` have the same one, as do `--max-tokens` and `--max_tokens`."""
    return "--" + re.sub("[-_]", "", name.lower()) if name.startswith("--") else name


class Spellings:
    def __init__(self, command: str, actions: Sequence[argparse.Action]) -> None:
        self._command = command
        self._actions = {name: action for action in actions for name in action.option_strings}
        own = {_key(name): Alias(name) for name in self._actions}
        borrowed = {
            _key(name): alias._replace(flag=own[_key(alias.flag)].flag)
            for name, alias in ALIASES.items()
            if _key(alias.flag) in own
        }
        self._meanings = borrowed | own

    def respell(self, words: Sequence[str]) -> list[str]:
        done, rest = [], collections.deque(words)
        while rest and rest[0] != _END_OF_FLAGS:
            word = rest.popleft()
            flag = _as_flag(word)
            if flag and _key(flag.name) in self._meanings:
                done.append(self._with_value(flag, rest))
            elif flag and not word.startswith("--"):  # absl's --undefok may yet excuse a long one
                raise self.unexpected(word)
            else:
                done.append(word)
        return [*done, *rest]

    def _with_value(self, flag: _Flag, rest: collections.deque[str]) -> str:
        """It takes the next word from `rest`, if that is its value."""
        name, translate = self._meanings[_key(flag.name)]
        value, action = flag.value, self._actions[name]
        if value is None and action.const is True and action.nargs == argparse.OPTIONAL:
            # A prompt may follow a switch.
            value = rest.popleft() if rest and is_truth_value(rest[0]) else "true"
        elif value is None and action.nargs is None and rest and _is_value(rest[0]):
            value = rest.popleft()
        return name if value is None else f"{name}={translate(value)}"

    def unexpected(self, words: str) -> StrataError:
        """For what is left of a command line that no flag takes."""
        first = words.partition(" ")[0]
        refuse_model(first)
        if not (flag := _as_flag(first)):
            return StrataError(
                f"unexpected argument {brief(words)}; put quotes round a value that has spaces"
            )
        for name, advice in ADVICE.items():
            if _key(name) == _key(flag.name):
                return StrataError(f"{flag.name} is llama.cpp's flag; here, {advice}")
        nearest = self._nearest(flag.name)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"see {self._command} --help"
        return StrataError(f"unknown flag {brief(flag.name)}; {hint}")

    def _nearest(self, name: str) -> list[str]:
        """Of the flags that the help shows, and so none of absl's."""
        if len(name) <= _LONGEST_SHORT:
            return []
        shown = [flag for flag, action in self._actions.items() if action.help != argparse.SUPPRESS]
        long = "--" + name.lstrip("-").lower().replace("_", "-")
        begun = [flag for flag in shown if flag.startswith(long)]
        return begun or difflib.get_close_matches(long, shown, cutoff=_NEAR)


def refuse_model(word: str) -> None:
    """Other programs take their model as a plain argument. Taken as a prompt, it would fetch the default one."""
    if _MODEL.fullmatch(word) and not _as_flag(word):
        raise StrataError(f"{brief(word)} looks like a model; put -m before it")


def _is_value(word: str) -> bool:
    return word != _END_OF_FLAGS and not _as_flag(word)


# The groups of the help, with the settings in each.
_GROUPS = {
    "length": "max_tokens min_tokens stop stop_ids ignore_eos",
    "sampling": "temperature top_k top_p min_p seed repetition_penalty presence_penalty frequency_penalty "
    "top_logprobs",
    "thinking and the chat template": "raw continue_final_message thinking reasoning_effort thinking_budget "
    "template_args",
    "tools and constraints": "tools tool_choice parallel_tool_calls json_schema regex grammar",
    "model": "config model mtp context kv yarn_truncate strict",
    "devices and memory": "platform devices cards expert_shards device_memory split split_of expert_cache "
    "expert_profile adapt",
    "speed": "prefill_chunk slots prefix_cache cpu_workers stage_workers repack kernels",
    "drafts": "draft spec spec_min_p draft_vocabulary mtp_norm pipeline guess",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}
_NOTES = "Flags also take underscores. Turn a switch off as in --no-pipeline."


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings:
            return super()._format_action_invocation(action)
        names = ", ".join([*shown_with(action.option_strings[0]), *action.option_strings])
        needs_value = action.nargs not in (0, argparse.OPTIONAL)
        return f"{names} {action.metavar or 'X'}" if needs_value else names


class Parser(argparse_flags.ArgumentParser):
    """absl's argparse front end: unlike its global flags, it lets the commands be imported side by side."""

    def __init__(self, module: str, description: str | None, examples: Sequence[str] = ()) -> None:
        """An example has the words that follow the command."""
        package, _, name = module.partition(".")
        command = f"{PROGRAM} {name.replace('_', '-')}" if package == "strata_jax" else f"python -m {module}"
        if examples:
            description = (
                f"{description}\n\n{section('examples', [f'{command} {line}' for line in examples])}"
            )
        super().__init__(prog=command, description=description, allow_abbrev=False, formatter_class=_Help)
        self._groups: dict[str, Any] = {}
        self.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")

    def group(self, title: str | None) -> Any:
        """That part of the help. Its `add_argument` is argparse's."""
        if title is None:
            return self
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)
        return self._groups[title]

    def add_switch(self, name: str, help: str, title: str | None = None) -> None:
        """`--name`, `--no-name`, or `--name` with true or false."""
        flag, group = _flag(name), self.group(title)
        group.add_argument(flag, nargs="?", const=True, type=_switch, help=help)
        off = _flag(f"no_{name}")
        group.add_argument(off, dest=name, action="store_const", const=False, help=argparse.SUPPRESS)

    def add_settings(
        self, settings: Any, only: Mapping[str, str] | None = None, title: str | None = None
    ) -> None:
        """A flag for each field of a dataclass that was made with `key`. The others are for Python only.

        `only` has the fields that are wanted, each with the default to show.
        """
        for field in dataclasses.fields(settings):
            if "help" not in field.metadata or (only and field.name not in only):
                continue
            default = only[field.name] if only else _in_words(field.default)
            help = f"{field.metadata['help']} (default: {default})"
            under = title or _GROUP_OF.get(field.name)
            if field.type in (Boolean, MaybeBoolean):
                self.add_switch(field.name, help, under)
            else:
                action = "append" if field.default == () else "store"
                self.group(under).add_argument(_flag(field.name), action=action, help=help)

    def add_config(self) -> None:
        help = "a YAML file, or the name of a shipped one (see below); flags override it"
        self.group(_GROUP_OF["config"]).add_argument("--config", metavar="FILE", help=help)
        self.add_settings(Config)
        self.epilog = f"{section('shipped configs', _shipped_configs())}\n\n{_NOTES}"

    def format_help(self) -> str:
        """argparse's own usage line would list every flag."""
        if self._groups:
            plain = [f" [{action.metavar}]" for action in self._actions if not action.option_strings]
            self.usage = f"%(prog)s [FLAGS]{''.join(plain)}"
        return super().format_help()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            words = flags.FLAGS.read_flags_from_files(args, force_gnu=True)  # those of absl's --flagfile
        except (flags.Error, ValueError) as error:  # the second, if the file is not text
            raise StrataError(f"cannot use --flagfile: {error}") from None
        try:
            parsed = super().parse_known_args(self._spellings().respell(words), namespace)
        except StrataError:
            raise
        except (flags.Error, ValueError) as error:  # absl's flags do not report through argparse
            raise StrataError(error) from None
        _check_profile_file()
        return parsed

    def error(self, message: str) -> NoReturn:
        if (extra := message.removeprefix("unrecognized arguments: ")) != message:
            raise self._spellings().unexpected(extra)
        raise StrataError(message)

    def _spellings(self) -> Spellings:
        return Spellings(self.prog, self._actions)


def _check_profile_file() -> None:
    """absl writes it as the process exits, when a failure would be a traceback."""
    if not (path := app.PROFILE_FILE.value):
        return
    folder = os.path.dirname(path) or os.curdir
    place = path if os.path.exists(path) else folder
    if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(place, os.W_OK):
        raise StrataError(f"cannot write the --profile_file {path}")


def _shipped_configs() -> list[str]:
    """Each with the first sentence of its opening comment."""
    lines = []
    for name, path in shipped_files().items():
        comment = path.read_text().partition("\n")[0].removeprefix("# ")
        lines.append(f"{name:<18}{comment.partition('. ')[0].removesuffix('.')}")
    return lines


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _in_words(default: object) -> str:
    if default in (None, (), ""):
        return "none"
    return str(default).lower() if isinstance(default, bool) else str(default)


def _switch(text: str) -> bool:
    try:
        return parse("a switch", Boolean, text)
    except StrataError:
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}") from None


_BY_SIGNAL = 128  # what a shell adds to the number of the signal that ended a command


def given(args: Any, settings: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(settings))
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def config_from(args: Any) -> Config:
    return as_config(args.config).replace(**given(args, Config))


def require_extra(extra: str, *modules: str, user: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise StrataError(f'{user} needs the extra {extra} (in a clone, pip install -e ".[{extra}]")')


class _LogFormat(logging.PythonFormatter):
    """A library's log may quote a file's or a client's text."""

    def format(self, record: Any) -> str:
        return for_stream(super().format(record), sys.stderr)


def run(main: Callable[[Any], int | None], parser: Parser) -> None:
    def start(args: Any) -> int | None:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # absl would print every library's INFO lines
        status = main(args)
        print(end="", flush=True)  # so that a full disk shows here, and not at exit
        return status

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not end an answer half-way
    logging.get_absl_handler().setFormatter(_LogFormat())
    sys.excepthook = lambda _kind, error, _traceback: show_traceback(error)
    try:
        app.run(start, flags_parser=lambda argv: parser.parse_args(argv[1:]))
    except StrataError as error:
        say(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(_BY_SIGNAL + signal.SIGINT)
    except BrokenPipeError:  # the reader has gone, as `head` does
        _drop_output()
        sys.exit(_BY_SIGNAL + signal.SIGPIPE)
    except OSError as error:  # our own files report their errors, so one with no name is a standard stream's
        _drop_output()
        say(f"error: cannot use {error.filename or 'standard input or output'}: {error.strerror or error}")
        sys.exit(1)


def _drop_output() -> None:
    """Python would try again at exit to write what is left, and report that too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
