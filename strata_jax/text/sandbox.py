"""Running a chat template, which is a stranger's program, within limits."""

import contextlib
import contextvars
import datetime
import functools
import inspect
import itertools
import json
import re
import string
import types
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sized, ValuesView
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.visitor import NodeTransformer

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError

MAX_DEPTH = 64
MAX_STRING = 1 << 25
ITEM = 32  # what a value counts for, beside its text

# Real templates look through a conversation again for each message, so a long one earns much more work.
LEAST_BUDGET = 1 << 25
BUDGET_FOR_A_CHARACTER = 2048
MOST_BUDGET = 1 << 30

_CONTAINERS = (list, tuple, set, frozenset, range, ItemsView, KeysView, ValuesView)


def size_of(value: Any, most: int, *, item: int = ITEM, indent: int = 0) -> int:
    """About the length of `value` written out. The count ends once it passes `most`.

    A part counts each time it occurs, since a few shared lists can print, compare or hash for ever.
    """
    size = 0

    def add(parts: Iterable[Any], depth: int) -> None:
        nonlocal size
        for part in parts:
            pacing.checkpoint()
            if size > most:
                return
            if depth > MAX_DEPTH:
                raise StrataError(f"a value is nested more than {MAX_DEPTH} deep, or holds itself")
            size += item + indent * depth
            if isinstance(part, str):
                size += len(part)
            elif isinstance(part, (dict, Mapping)):  # the plain types come first, as they are quick to test
                add(itertools.chain(part, part.values()), depth + 1)
            elif isinstance(part, _CONTAINERS):
                add(part, depth + 1)
            elif depth and isinstance(part, Iterator):
                raise StrataError("a value holds an iterator, whose size is unknown")
            else:
                size += len(repr(part))

    add([value], 0)
    return size


class Budget:
    """Of one rendering. It has no clock, so the same input is always accepted or always refused."""

    def __init__(self, input_size: int) -> None:
        self.total = self.left = min(LEAST_BUDGET + BUDGET_FOR_A_CHARACTER * input_size, MOST_BUDGET)
        self.calls = 0  # that have not returned


_current: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")
current = _current.get


@contextlib.contextmanager
def spending(input_size: int) -> Iterator[None]:
    token = _current.set(Budget(input_size))
    try:
        yield
    finally:
        _current.reset(token)


def spend(amount: int) -> None:
    pacing.checkpoint()
    budget = current()
    budget.left -= amount
    if budget.left < 0:
        raise StrataError(f"it needs more than its limit of {budget.total:,} units of work")


def checked_length(length: int) -> int:
    """Of a string that is about to be made."""
    if length > MAX_STRING:
        raise StrataError(f"it makes a value of more than the limit of {MAX_STRING:,} characters")
    return length


def size(value: Any, *, item: int = ITEM, indent: int = 0) -> int:
    """`size_of`, for a template's value."""
    if isinstance(value, str):
        return checked_length(len(value))
    return checked_length(size_of(value, MAX_STRING, item=item, indent=indent))


# What a chat template may call, and what each call costs, judged from its arguments before it runs.
#
# A cost bounds both the time and the size of the result, within a constant factor. Each function here takes
# the arguments of what it prices. None stands for constant time. What is not listed is not offered.

Cost = Callable[..., int]

MAX_INTEGER_BITS = 128
_POINTER = 8  # a list's item that is only copied
_STRFTIME_GROWTH = 256  # Python gives up on a longer result
_PERCENT_WIDTHS = re.compile(r"[%)][-+ #0]*(\*|\d*)\.?(\*|\d*)")


def checked_number(value: Any) -> Any:
    """With only small integers, all arithmetic takes constant time."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise StrataError(f"it makes an integer of more than the limit of {MAX_INTEGER_BITS} bits")
    return value


def _length(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _width(value: Any) -> int:
    """Of padding that is given as a count or as text."""
    return abs(value) if isinstance(value, int) else _length(value)


def copied(value: Any) -> int:
    return len(value) if isinstance(value, str) else _POINTER * _length(value)


def _reads(*args: Any, **kwargs: Any) -> int:
    """Goes once through all of its arguments."""
    return sum(map(size, args)) + sum(map(size, kwargs.values()))


def _reads_slowly(*args: Any, **kwargs: Any) -> int:
    """The same, but in Python, or with an object for every few characters."""
    return ITEM * _reads(*args, **kwargs)


def _rewrites(*args: Any, **kwargs: Any) -> int:
    """May copy the text, or another argument, for each of its characters."""
    return _reads(*args, **kwargs) ** 2


def _reads_the_rest(_: Any, /, *args: Any) -> int:
    return _reads(*args)


def visits(value: Any, *args: Any, **kwargs: Any) -> int:
    """Takes each item, but does not look inside it. A filter or test that it calls pays for itself."""
    return _length(value) * (ITEM + _reads(*args, **kwargs))


def _compares(value: Any, *args: Any, **kwargs: Any) -> int:
    """`sort` copies a key for each attribute in a list with commas."""
    keys = 1 + sum(each.count(",") for each in (*args, *kwargs.values()) if isinstance(each, str))
    return keys * (size(value) + visits(value, *args, **kwargs))


def _hashes(value: Any = (), /, *args: Any, **kwargs: Any) -> int:
    """Keys can be made to collide."""
    if not _length(value):
        return 0
    return _compares(value, *args, **kwargs) + _length(value) ** 2


def searched(container: Any) -> int:
    return 0 if isinstance(container, Mapping) else size(container)


def _searches(value: Any, seq: Any) -> int:
    return size(value) + searched(seq)


def _pads(value: Any, width: Any = 80, *_: Any) -> int:
    return checked_length(size(value) + _width(width))


def _groups(value: Any, *args: Any, **kwargs: Any) -> int:
    """There may be as many groups, or as much filling, as is asked for."""
    return visits(value) + ITEM * sum(map(_width, [*args, *kwargs.values()]))


def _rounds(value: Any, precision: int = 0, method: str = "common") -> int:
    return _width(precision) ** 2  # it takes that power of ten


def _sums(iterable: Any, attribute: Any = None, start: Any = 0) -> int:
    """Lists are copied for each one that is added."""
    copies = 1 if isinstance(start, int | float) else _length(iterable)
    return copies * _reads(iterable, start) + visits(iterable, attribute)


def _joins(value: Any, d: Any = "", attribute: Any = None) -> int:
    return checked_length(size(value) + _length(value) * size(d)) + visits(value, attribute or "")


def _replaces(s: Any, old: Any, new: Any, count: Any = None) -> int:
    plain = type(s) is str and type(old) is str  # or else they may be converted or escaped first
    found = s.count(old) if plain else size(s) + 1
    most = min(found, count) if isinstance(count, int) and count >= 0 else found
    return checked_length(_reads(s, old, new) + most * size(new))


def _indents(s: str, width: Any = 4, first: bool = False, blank: bool = False) -> int:
    lines = 1 + sum(map(s.count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
    return checked_length(len(s) + lines * _width(width)) + lines * ITEM


def _splits(text: str, sep: str | None = None, maxsplit: int = -1) -> int:
    pieces = text.count(sep) if sep else len(text) // 2
    return _reads(text, sep) + ITEM * (pieces if maxsplit < 0 else min(pieces, maxsplit))


def _scans(value: Any, chars: Any = None, *_: Any) -> int:
    """Stripping, and searching from the right, may compare each character with each of `chars`."""
    return size(value) * (1 + _length(chars) // _POINTER) + _length(chars)


def _splits_from_the_right(text: str, sep: str | None = None, maxsplit: int = -1) -> int:
    return _splits(text, sep, maxsplit) + _scans(text, sep)


def _filled(pattern: str, fields: int, widths: list[str], values: Any) -> int:
    return checked_length(len(pattern) + fields * size(values) + sum(map(int, filter(None, widths))))


def _formats(pattern: str, /, *args: Any, **kwargs: Any) -> int:
    parsing = checked_length(ITEM * len(pattern))
    fields = [
        (name, spec or "") for _, name, spec, _ in string.Formatter().parse(pattern) if name is not None
    ]
    if any("." in name or "[" in name or "{" in spec for name, spec in fields):
        raise StrataError("format takes only plain fields, with no attributes and no nested widths")
    widths = [width for _, spec in fields for width in re.findall(r"\d+", spec)]
    return parsing + _filled(pattern, len(fields), widths, (args, kwargs))


def _interpolates(pattern: Any, /, *args: Any, **kwargs: Any) -> int:
    if not isinstance(pattern, str):
        raise StrataError("a format must be a string")
    parsing = checked_length(ITEM * len(pattern))
    widths = [width for pair in _PERCENT_WIDTHS.findall(pattern) for width in pair]
    if "*" in widths:
        raise StrataError("a format takes no * as a width")
    return parsing + _filled(pattern, pattern.count("%"), widths, (args, kwargs))


def _dumps(
    value: Any,
    ensure_ascii: Any = False,
    *,
    indent: Any = None,
    separators: Any = None,
    sort_keys: Any = False,
) -> int:
    padding = size(separators) if separators else 0
    return size(value, item=ITEM + padding, indent=_width(indent)) + checked_length(_width(indent))


def _adds(left: Any, right: Any) -> int:
    return checked_length(copied(left) + copied(right))


def _subtracts(left: Any, right: Any) -> int:
    """The keys of a mapping are a set."""
    return _hashes(left) + _hashes(right)


def _multiplies(left: Any, right: Any) -> int:
    count, repeated = (left, right) if isinstance(left, int) else (right, left)
    return checked_length(max(count, 0) * copied(repeated)) if isinstance(count, int) else 0


def _raises(base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        checked_number(1 << min(exponent, MAX_INTEGER_BITS))  # the least that it can come to
    return 0


def _takes_the_remainder(value: Any, num: Any = 2) -> int:
    return _interpolates(value, num) if isinstance(value, str) else 0


def _table(*rows: tuple[Cost | None, str]) -> dict[str, Cost | None]:
    return {name: cost for cost, names in rows for name in names.split()}


OPERATORS: dict[str, Cost] = {
    "+": _adds,
    "-": _subtracts,
    "*": _multiplies,
    "**": _raises,
    "%": _takes_the_remainder,
}

FILTERS = _table(
    (None, "abs count d default first last length"),
    (_reads, "attr capitalize e escape float forceescape int lower safe string truncate upper"),
    (_reads_slowly, "filesizeformat pprint title urlencode wordcount xmlattr"),
    (_rewrites, "striptags urlize wordwrap"),
    (visits, "items list map random reject rejectattr reverse select selectattr"),
    (_compares, "dictsort groupby max min sort"),
    (_hashes, "unique"),
    (_groups, "batch slice"),
    (_pads, "center"),
    (_interpolates, "format"),
    (_indents, "indent"),
    (_joins, "join"),
    (_replaces, "replace"),
    (_rounds, "round"),
    (_sums, "sum"),
    (_dumps, "tojson"),
    (_scans, "trim"),
)

TESTS = _table(
    (None, "boolean callable defined escaped false float integer iterable mapping none number sameas"),
    (None, "sequence string true undefined"),
    (_reads, "filter lower test upper == != < <= > >= eq equalto ge greaterthan gt le lessthan lt ne"),
    (_takes_the_remainder, "divisibleby even odd"),
    (_searches, "in"),
)

# Of strings, lists, mappings, `loop` and `cycler`. The first argument is the owner.
METHODS = _table(
    (None, "cycle items keys next reset values"),
    (_reads_the_rest, "changed endswith get startswith"),
    (_reads, "capitalize casefold copy count find index lower partition removeprefix removesuffix"),
    (_reads, "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace"),
    (_reads, "istitle isupper swapcase title upper"),
    (_reads_slowly, "splitlines"),
    (_scans, "lstrip rfind rindex rpartition rstrip strip"),
    (_pads, "center ljust rjust zfill"),
    (_splits, "split"),
    (_splits_from_the_right, "rsplit"),
    (_formats, "format"),
    (lambda separator, items: _joins(items, separator), "join"),
    (_replaces, "replace"),
)

GLOBALS = _table(
    (_reads, "cycler joiner raise_exception range"),
    (_hashes, "dict namespace"),
    (lambda pattern: _STRFTIME_GROWTH * size(pattern), "strftime_now"),
)


# Charging for the parts of a template that Jinja runs with no hook: loops, output, comparisons and slices.
#
# Each gets a filter in the template's tree, which pays for a value and hands it on.

# Jinja's time to compile grows with the products of these.
MAX_NODES = 50_000
MAX_VARIABLES = 1000
MAX_NESTING = 20  # of loops and macros

# In the budget's units.
NODE = 8  # of a block's tree, each time that the block is entered
CALL = 128
_ENTRY = 32

_OF_OTHER_FILES = (nodes.Block, nodes.Extends, nodes.FromImport, nodes.Import, nodes.Include)


class Opened(NamedTuple):
    """A value to price, and one to use. They differ for an iterator, whose length shows only as it is read."""

    seen: Any
    given: Any


def opened(value: Any) -> Opened:
    is_plain = isinstance(value, str | dict | list | int)  # far quicker than the test for an iterator
    if is_plain or not isinstance(value, Iterator):
        return Opened(value, value)
    if isinstance(value, LoopContext):  # to read it would end the loop
        raise StrataError("only a macro may be given `loop` itself")
    items = list(value)
    return Opened(items, iter(items))


def _meter(cost: Cost, *, opens: bool = False) -> Callable[..., Any]:
    @jinja2.pass_context  # so that Jinja does not run it on constants as it compiles
    def pay(_: Any, value: Any, *args: Any) -> Any:
        seen, given = opened(value) if opens else (value, value)
        spend(cost(seen, *args))
        return given

    return pay


# No template can spell a name with a space.
METERED_FILTERS = {
    "pay a fee": _meter(lambda _, fee: fee),
    "pay to read": _meter(size),
    "pay to copy": _meter(copied),
    "pay to search": _meter(searched, opens=True),
    "pay to visit": _meter(visits, opens=True),
}


def _paying(name: str, value: nodes.Expr, *constants: Any) -> nodes.Filter:
    args = list(map(nodes.Const, constants))
    return nodes.Filter(value, name, args, [], None, None, lineno=value.lineno)  # no keywords, * or **


def _read(value: nodes.Expr) -> nodes.Filter:
    return _paying("pay to read", value)


class _Installer(NodeTransformer):
    def __init__(self) -> None:
        self._visited = 0
        self._nesting = 0
        self._variables: set[str] = set()

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self._visited += 1
        if self._visited > MAX_NODES:
            raise StrataError(f"it has more than the limit of {MAX_NODES:,} names, constants and operations")
        if isinstance(node, nodes.Name | nodes.NSRef | nodes.Macro):
            self._variables.add(node.name)
            if len(self._variables) > MAX_VARIABLES:
                raise StrataError(f"it has more than the limit of {MAX_VARIABLES:,} variables")
        if isinstance(node, _OF_OTHER_FILES):
            raise StrataError(f"it uses {type(node).__name__.lower()}, but a chat template stands alone")
        return super().visit(node)

    def _block(self, node: nodes.Macro | nodes.CallBlock | nodes.For) -> int:
        """Makes the body pay as it is entered, for every branch in it. Returns the fee."""
        before = self._visited
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise StrataError(f"its loops and macros are nested more than {MAX_NESTING} deep")
        self.generic_visit(node)
        self._nesting -= 1
        fee = _ENTRY + NODE * (self._visited - before)
        payment = _paying("pay a fee", nodes.Const(None, lineno=node.lineno), fee)
        node.body = [nodes.ExprStmt(payment, lineno=node.lineno), *node.body]
        return fee

    def visit_Macro(self, node: nodes.Macro | nodes.CallBlock) -> nodes.Node:
        self._block(node)
        return node

    visit_CallBlock = visit_Macro

    def visit_For(self, node: nodes.For) -> nodes.Node:
        fee = self._block(node)
        if isinstance(node.test, nodes.Expr):  # it runs for the items that it drops, too
            node.test = _paying("pay a fee", node.test, fee)
        return node

    def visit_FilterBlock(self, node: nodes.FilterBlock) -> nodes.Node:
        self.generic_visit(node)
        node.filter = _read(node.filter)
        return node

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        node.nodes = [_read(self.visit(part)) for part in node.nodes]
        return node

    visit_Concat = visit_Output

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        """A comparison ends with its shorter side, so one side pays: a constant if there is one."""
        self.generic_visit(node)
        sides: list[nodes.Compare | nodes.Operand] = [node, *node.ops]
        for before, operand in zip(sides, node.ops, strict=False):
            if operand.op in ("in", "notin"):
                before.expr = _read(before.expr)
                operand.expr = _paying("pay to search", operand.expr)
            elif isinstance(operand.expr, nodes.Const):
                operand.expr = _read(operand.expr)
            else:
                before.expr = _read(before.expr)
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        node.key = _read(self.visit(node.key))
        node.value = self.visit(node.value)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _paying("pay to copy", node) if isinstance(node.arg, nodes.Slice) else node

    def visit_Call(self, node: nodes.Call | nodes.Filter | nodes.Test) -> nodes.Node:
        self.generic_visit(node)
        if node.dyn_args:
            node.dyn_args = _paying("pay to visit", node.dyn_args)
        if node.dyn_kwargs:
            node.dyn_kwargs = _paying("pay to visit", node.dyn_kwargs)
        return node

    visit_Filter = visit_Test = visit_Call

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        checked_number(node.value)
        return node


def installed(template: nodes.Template, environment: jinja2.Environment) -> nodes.Template:
    _Installer().visit(template)
    template.set_environment(environment)
    return template


# Jinja, with every loop, call and operator paid for from a budget before it runs.
#
# A template comes from a model file, so it is a stranger's program. Jinja's own sandbox keeps it from Python's
# internals; this one also bounds its time and memory.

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


def _paid(function: Callable[..., Any], cost: Cost) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        listed = list(map(opened, args))
        named = {name: opened(value) for name, value in kwargs.items()}
        own = listed[1:] if args and isinstance(args[0], _PASSED_BY_JINJA) else listed
        price = cost(*(each.seen for each in own), **{name: each.seen for name, each in named.items()})
        spend(CALL + price)
        result = function(
            *(each.given for each in listed), **{name: each.given for name, each in named.items()}
        )
        if isinstance(result, str):  # escaping and the like make text a few times longer
            spend(size(result))
        return checked_number(result)

    # A filter's attributes tell Jinja what to pass it. A class's would be more for the template to call.
    return functools.wraps(function)(run) if isinstance(function, types.FunctionType) else run


def _offered(functions: dict[str, Any], table: dict[str, Cost | None]) -> dict[str, Any]:
    return {name: _paid(functions[name], cost) if cost else functions[name] for name, cost in table.items()}


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(OPERATORS)

    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        # The optimizer would run a template's expressions as it compiles them.
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters = _offered(self.filters | {"tojson": _to_json}, FILTERS) | METERED_FILTERS
        self.tests = _offered(self.tests, TESTS)
        own = {"namespace": _Namespace, "raise_exception": _raise, "strftime_now": _now}
        self.globals = _offered(dict(self.globals) | own, GLOBALS)

    def call_filter(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """For `map`, which takes a filter by name."""
        if name in METERED_FILTERS:
            raise StrataError(f"there is no filter named {name!r}")
        return super().call_filter(name, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "-":  # a mapping's keys take away any iterable
            left, right = opened(left).seen, opened(right).seen
        spend(OPERATORS[operator](left, right))
        return checked_number(self.binop_table[operator](left, right))

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Filters find their `attribute` here too. They have paid for what a list or mapping holds, but no more."""
        spend(NODE + size(argument))
        item = super().getitem(obj, argument)
        if not isinstance(obj, dict | list | tuple | str):
            spend(size(item))
        return item

    def _priced(self, function: Any) -> Any:
        if isinstance(function, _PAY_AS_THEY_RUN) or function in self.globals.values():
            return function
        method = inspect.unwrap(function)  # Jinja wraps `str.format`
        name = getattr(method, "__name__", type(method).__name__)
        if name not in METHODS or not hasattr(method, "__self__"):
            raise StrataError(f"it calls {name}, which templates may not")
        cost = METHODS[name]
        return _paid(function, functools.partial(cost, method.__self__)) if cost else function

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        account = current()
        if account.calls >= MAX_CALL_DEPTH:
            raise StrataError(f"its macros call each other more than {MAX_CALL_DEPTH} deep")
        spend(CALL)
        account.calls += 1
        try:
            return super().call(context, self._priced(function), *args, **kwargs)
        finally:
            account.calls -= 1


def compiled(source: str) -> jinja2.Template:
    if len(source) > MAX_SOURCE:
        raise StrataError(f"it has {len(source):,} characters, and the limit is {MAX_SOURCE:,}")
    sandbox = _Sandbox()
    return sandbox.from_string(installed(sandbox.parse(source), sandbox))


def rendered(template: jinja2.Template, names: dict[str, Any], input_size: int) -> str:
    pieces, length = [], 0
    with spending(input_size):
        for piece in template.generate(names):
            length = checked_length(length + len(piece))
            pieces.append(piece)
    return "".join(pieces)
