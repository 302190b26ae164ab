"""The commands' flags, made from the settings; and running a command so that a mistake is one line."""

import argparse
import dataclasses
import difflib
import importlib.util
import io
import itertools
import os
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from absl import app, flags, logging
from absl.flags import argparse_flags

from strata_jax import __version__
from strata_jax.api.options import MAX_COUNT
from strata_jax.base.display import PROGRAM, section
from strata_jax.base.errors import StrataError, brief, for_stream
from strata_jax.base.notices import say, show_traceback
from strata_jax.base.settings import Boolean, MaybeBoolean, key_name
from strata_jax.config import MAX_TOKENS, Config, as_config, shipped_files
from strata_jax.weights.names import HUB

# llama.cpp's names for our settings. The help shows the first of each.
ALIASES = {
    "model": ["-m"],
    "prompt": ["-p"],
    "prompt_file": ["-f", "--file"],
    "system": ["-sys", "--system-prompt"],
    "max_tokens": ["-n", "--predict", "--n-predict"],
    "context": ["-c", "--ctx-size"],
    "cpu_workers": ["-t", "--threads"],
    "seed": ["-s"],
    "temperature": ["--temp"],
    "repetition_penalty": ["--repeat-penalty"],
}
HUB_FLAGS = ["-hf", "-hfr", "--hf-repo"]
# The values that have a special meaning in llama.cpp, as ours.
_SPECIAL_VALUES = {
    "max_tokens": {"-1": str(MAX_COUNT), "-2": str(MAX_COUNT)},
    "context": {"0": str(MAX_TOKENS)},  # it is cut to the model's own
    "cpu_workers": {"-1": "auto", "0": "auto"},
}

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
    "expert_profile adapt expert_ram kv_resident",
    "speed": "prefill_chunk slots prefix_cache cpu_workers stage_workers repack kernels",
    "drafts": "draft spec spec_min_p draft_vocabulary mtp_norm pipeline guess",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}

_FLAG = re.compile(r"--?[a-zA-Z][\w-]*")
_SHORT_WITH_NUMBER = re.compile(r"-[a-z]\d+")  # -n32
_MODEL = re.compile(r"hf://\S+|\S+\.gguf", re.IGNORECASE)
_TRUTH_VALUES = ("true", "false", "yes", "no", "on", "off", "1", "0")
_NEAR = 0.8  # by difflib's default, unrelated flags are near
_BY_SIGNAL = 128  # what a shell adds to the number of the signal that ended a command


class Parser(argparse_flags.ArgumentParser):
    """absl's argparse front end. Its flags also take underscores and llama.cpp's names, and it raises StrataError."""

    def __init__(self, module: str, description: str | None, examples: Sequence[str] = ()) -> None:
        """Make the parser of a command's module. An example has the words that follow the command."""
        package, _, name = module.partition(".")
        command = f"{PROGRAM} {name.replace('_', '-')}" if package == "strata_jax" else f"python -m {module}"
        if examples:
            description = (
                f"{description}\n\n{section('examples', [f'{command} {line}' for line in examples])}"
            )
        self._groups: dict[str, Any] = {}
        self._flags: dict[str, argparse.Action] = {}
        super().__init__(
            prog=command,
            description=description,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=36),
        )
        self.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")

    def group(self, title: str) -> Any:
        """Return the part of the help that has this title, to give to `add_argument`."""
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)
        return self._groups[title]

    def add_argument(self, *names: str, group: Any = None, **options: Any) -> argparse.Action:
        """Add an argument as argparse does, with its other spellings. Add to a group only through this."""
        add = group.add_argument if group else super().add_argument

        def register(*spellings: str, **options: Any) -> argparse.Action:
            action = add(*spellings, **options)
            self._flags |= dict.fromkeys(action.option_strings, action)
            return action

        first, *others = names
        if others or not first.startswith("--") or first[2:] in flags.FLAGS:  # positional, or absl's own
            return register(*names, **options)
        name = key_name(first[2:])
        aliases = ALIASES.get(name, [])
        options.setdefault("dest", name)
        action = register(*aliases[:1], _flag(name), **options)
        extra = {"dest": action.dest, "required": False, "default": argparse.SUPPRESS}
        spellings = {f"--{name}", *aliases, *(f"--{key_name(alias[2:])}" for alias in aliases[1:])}
        if hidden := sorted(spellings - self._flags.keys()):
            register(*hidden, **options | extra | {"help": argparse.SUPPRESS})
        if name == "model":
            register(*HUB_FLAGS, type=_in_hub, metavar="R", help="a repository of the hub", **extra)
        return action

    def add_switch(self, name: str, help: str, group: Any = None) -> None:
        """Add `--name` and `--no-name`. With neither, the value is None."""
        self.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=help, group=group)
        off: dict[str, Any] = {
            "action": "store_false",
            "default": argparse.SUPPRESS,
            "help": argparse.SUPPRESS,
        }
        self._flags[f"--no_{name}"] = super().add_argument(f"--no_{name}", dest=name, **off)

    def add_settings(
        self, settings: Any, only: Mapping[str, str] | None = None, title: str = "other settings"
    ) -> None:
        """Add a flag for each field of a dataclass that was made with `key`. The others are for Python only.

        `only` has the fields that are wanted, each with the default to show. `title` is for those of no group.
        """
        for field in dataclasses.fields(settings):
            if "help" not in field.metadata or (only and field.name not in only):
                continue
            default = only[field.name] if only else _in_words(field.default)
            help = f"{field.metadata['help']} (default: {default})"
            group = self.group(_GROUP_OF.get(field.name, title))
            if field.type in (Boolean, MaybeBoolean):
                self.add_switch(field.name, help, group)
            else:
                action = "append" if field.default == () else "store"
                self.add_argument(_flag(field.name), action=action, metavar="X", help=help, group=group)

    def add_config(self) -> None:
        """Add `--config`, and a flag for each of its keys."""
        help = "a YAML file, or the name of a shipped one (see below); flags override it"
        self.add_argument("--config", metavar="FILE", help=help, group=self.group("model"))
        self.add_settings(Config)
        self.usage = "%(prog)s [FLAGS]"  # argparse's own would list them all
        self.epilog = f"{section('shipped configs', _shipped_configs())}\n\nFlags also take underscores."

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            words = flags.FLAGS.read_flags_from_files(sys.argv[1:] if args is None else args, force_gnu=True)
        except (flags.Error, ValueError) as error:  # the second, if the file is not text
            self.error(f"cannot use --flagfile: {error}")
        self._refuse_misreadings(words[: words.index("--")] if "--" in words else words)
        try:
            parsed, extra = self.parse_known_args(words, namespace)
        except (flags.Error, ValueError) as error:  # absl's flags do not report through argparse
            self.error(str(error))
        if extra:
            self._refuse(extra[0])
        _check_profile_file()
        return parsed

    def error(self, message: str) -> NoReturn:
        raise StrataError(message) from None

    def _refuse_misreadings(self, words: Sequence[str]) -> None:
        """argparse would read llama.cpp's `-cb` as `-c b`, and take `--x="a b"` or a switch's value for a prompt."""
        for word, following in itertools.pairwise([*words, ""]):
            name = word.partition("=")[0]
            action = self._flags.get(name[:2] if _SHORT_WITH_NUMBER.fullmatch(word) else name)
            is_left_over = word.startswith("--") and " " not in word  # absl's --undefok may excuse it
            if not (action or is_left_over) and (_FLAG.fullmatch(name) or name[:2] in self._flags):
                self._refuse(word)
            if isinstance(action, argparse.BooleanOptionalAction) and following.lower() in _TRUTH_VALUES:
                self.error(
                    f"{name} takes no value; write {_flag(action.dest)} or {_flag(f'no_{action.dest}')}"
                )

    def _refuse(self, word: str) -> NoReturn:
        """Raise the error for a word that no argument takes."""
        name = word.partition("=")[0]
        if _FLAG.fullmatch(name):
            self.error(f"unknown flag {brief(name)}; {self._hint(name)}")
        if word.startswith("-"):
            self.error(f"{brief(word)} looks like a flag; put -- before it, or join it to its flag with =")
        refuse_model(word)
        self.error(f"unexpected argument {brief(word)}; put quotes round a value that has spaces")

    def _hint(self, name: str) -> str:
        shown = [flag for flag, action in self._flags.items() if action.help != argparse.SUPPRESS]
        long = _flag(key_name(name.lstrip("-")))
        near = [flag for flag in shown if flag.startswith(long)]
        near += difflib.get_close_matches(long, shown, cutoff=_NEAR)
        is_short = len(name) <= len("-ngl")  # llama.cpp's short flags are near to any word
        return f"did you mean {near[0]!r}?" if near and not is_short else f"see {self.prog} --help"


def _check_profile_file() -> None:
    """Refuse a --profile_file that cannot be written. absl writes it at exit, when a failure is a traceback."""
    if not (path := app.PROFILE_FILE.value):
        return
    folder = os.path.dirname(path) or os.curdir
    place = path if os.path.exists(path) else folder
    if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(place, os.W_OK):
        raise StrataError(f"cannot write the --profile_file {path}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _in_hub(repository: str) -> str:
    return repository if "://" in repository else HUB + repository


def _in_words(default: object) -> str:
    if default in (None, (), ""):
        return "none"
    return str(default).lower() if isinstance(default, bool) else str(default)


def _shipped_configs() -> list[str]:
    """Return a line for each shipped config, with the first sentence of its opening comment."""
    lines = []
    for name, path in shipped_files().items():
        comment = path.read_text().partition("\n")[0].removeprefix("# ")
        lines.append(f"{name:<18}{comment.partition('. ')[0].removesuffix('.')}")
    return lines


def refuse_model(word: str) -> None:
    """Refuse a model as a plain argument, as other programs take it. As a prompt, it would fetch the default one."""
    if _MODEL.fullmatch(word):
        raise StrataError(f"{brief(word)} looks like a model; put -m before it")


def setting_name(flag: str) -> str:
    """Return the setting that a flag stands for, with or without its hyphens: `temp` gives `temperature`."""
    names = {key_name(alias.lstrip("-")): name for name, aliases in ALIASES.items() for alias in aliases}
    bare = key_name(flag.lstrip("-"))
    return names.get(bare, bare)


def setting_value(name: str, value: Any) -> Any:
    """Return a flag's value as its setting takes it: -1 for `max_tokens` gives the largest count."""
    return _SPECIAL_VALUES[name].get(value, value) if name in _SPECIAL_VALUES else value


def given(args: Any, settings: Any) -> dict[str, Any]:
    """Return the fields of a dataclass of settings that the command line has set."""
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(settings)}
    return {name: setting_value(name, value) for name, value in values.items() if value is not None}


def config_from(args: Any) -> Config:
    return as_config(args.config).replace(**given(args, Config))


def require_extra(extra: str, *modules: str, user: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise StrataError(f'{user} needs the extra {extra} (in a clone, pip install -e ".[{extra}]")')


class _LogFormat(logging.PythonFormatter):
    """Spells out terminal codes, since a library's log may quote a file's or a client's text."""

    def format(self, record: Any) -> str:
        return for_stream(super().format(record), sys.stderr)


def run(main: Callable[[Any], int | None], parser: Parser) -> None:
    """Run a command on the parsed command line, and exit with its status."""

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
    """Discard what is left to write, or Python would try again at exit and report that too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
