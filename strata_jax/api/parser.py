"""The commands' parser: flags made from the settings, in groups."""

import argparse
import dataclasses
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from absl import app, flags
from absl.flags import argparse_flags

from strata_jax.api import llama_flags
from strata_jax.api.spellings import Spellings
from strata_jax.base.config import Config, shipped_files
from strata_jax.base.errors import StrataError
from strata_jax.base.settings import Boolean, MaybeBoolean, parse
from strata_jax.base.version import VERSION

PROGRAM = "strata-jax"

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
        names = ", ".join([*llama_flags.shown_with(action.option_strings[0]), *action.option_strings])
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
        self.add_argument("--version", action="version", version=f"{PROGRAM} {VERSION}")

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


def section(title: str, lines: Sequence[str]) -> str:
    """Of a help text."""
    return f"{title}:\n" + textwrap.indent("\n".join(lines), "  ")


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
