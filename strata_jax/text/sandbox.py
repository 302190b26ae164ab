"""Jinja, with every loop, call and operator paid for from a budget before it runs.

A template comes from a model file, so it is a stranger's program. Jinja's own sandbox keeps it from Python's
internals; this one also bounds its time and memory.
"""

import datetime
import functools
import inspect
import json
import types
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro

from strata_jax.base.errors import StrataError
from strata_jax.text import budget, costs, meters

MAX_SOURCE = 1 << 18  # characters
MAX_CALL_DEPTH = 128
DATE = "fixed date"  # a variable that stops the clock. No template can spell it

_PASSED_BY_JINJA = (jinja2.Environment, Context, nodes.EvalContext)
_PAY_AS_THEY_RUN = (Macro, LoopContext, jinja2.utils.Joiner, jinja2.Undefined)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Jinja's would write out what it holds, before that could be paid for


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@jinja2.pass_context
def _now(context: Context, pattern: str) -> str:
    fixed = context.get(DATE)
    moment = datetime.datetime.fromisoformat(fixed) if fixed else datetime.datetime.now()
    return moment.strftime(pattern)


def _paid(function: Callable[..., Any], cost: costs.Cost) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        listed = list(map(meters.opened, args))
        named = {name: meters.opened(value) for name, value in kwargs.items()}
        own = listed[1:] if args and isinstance(args[0], _PASSED_BY_JINJA) else listed
        price = cost(*(each.seen for each in own), **{name: each.seen for name, each in named.items()})
        budget.spend(meters.CALL + price)
        result = function(
            *(each.given for each in listed), **{name: each.given for name, each in named.items()}
        )
        if isinstance(result, str):  # escaping and the like make text a few times longer
            budget.spend(budget.size(result))
        return costs.checked_number(result)

    # A filter's attributes tell Jinja what to pass it. A class's would be more for the template to call.
    return functools.wraps(function)(run) if isinstance(function, types.FunctionType) else run


def _offered(functions: dict[str, Any], table: dict[str, costs.Cost | None]) -> dict[str, Any]:
    return {name: _paid(functions[name], cost) if cost else functions[name] for name, cost in table.items()}


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(costs.OPERATORS)

    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        # The optimizer would run a template's expressions as it compiles them.
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters = _offered(self.filters | {"tojson": _to_json}, costs.FILTERS) | meters.METERED_FILTERS
        self.tests = _offered(self.tests, costs.TESTS)
        own = {"namespace": _Namespace, "raise_exception": _raise, "strftime_now": _now}
        self.globals = _offered(dict(self.globals) | own, costs.GLOBALS)

    def call_filter(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """For `map`, which takes a filter by name."""
        if name in meters.METERED_FILTERS:
            raise StrataError(f"there is no filter named {name!r}")
        return super().call_filter(name, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "-":  # a mapping's keys take away any iterable
            left, right = meters.opened(left).seen, meters.opened(right).seen
        budget.spend(costs.OPERATORS[operator](left, right))
        return costs.checked_number(self.binop_table[operator](left, right))

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Filters find their `attribute` here too. They have paid for what a list or mapping holds, but no more."""
        budget.spend(meters.NODE + budget.size(argument))
        item = super().getitem(obj, argument)
        if not isinstance(obj, dict | list | tuple | str):
            budget.spend(budget.size(item))
        return item

    def _priced(self, function: Any) -> Any:
        if isinstance(function, _PAY_AS_THEY_RUN) or function in self.globals.values():
            return function
        method = inspect.unwrap(function)  # Jinja wraps `str.format`
        name = getattr(method, "__name__", type(method).__name__)
        if name not in costs.METHODS or not hasattr(method, "__self__"):
            raise StrataError(f"it calls {name}, which templates may not")
        cost = costs.METHODS[name]
        return _paid(function, functools.partial(cost, method.__self__)) if cost else function

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        account = budget.current()
        if account.calls >= MAX_CALL_DEPTH:
            raise StrataError(f"its macros call each other more than {MAX_CALL_DEPTH} deep")
        budget.spend(meters.CALL)
        account.calls += 1
        try:
            return super().call(context, self._priced(function), *args, **kwargs)
        finally:
            account.calls -= 1


def compiled(source: str) -> jinja2.Template:
    if len(source) > MAX_SOURCE:
        raise StrataError(f"it has {len(source):,} characters, and the limit is {MAX_SOURCE:,}")
    sandbox = _Sandbox()
    return sandbox.from_string(meters.installed(sandbox.parse(source), sandbox))


def rendered(template: jinja2.Template, names: dict[str, Any], input_size: int) -> str:
    pieces, length = [], 0
    with budget.spending(input_size):
        for piece in template.generate(names):
            length = budget.checked_length(length + len(piece))
            pieces.append(piece)
    return "".join(pieces)
