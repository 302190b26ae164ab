"""Charging for the parts of a template that Jinja runs with no hook: loops, output, comparisons and slices.

Each gets a filter in the template's tree, which pays for a value and hands it on.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.visitor import NodeTransformer

from strata_jax.base.errors import StrataError
from strata_jax.text import budget, costs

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


def _meter(cost: costs.Cost, *, opens: bool = False) -> Callable[..., Any]:
    @jinja2.pass_context  # so that Jinja does not run it on constants as it compiles
    def pay(_: Any, value: Any, *args: Any) -> Any:
        seen, given = opened(value) if opens else (value, value)
        budget.spend(cost(seen, *args))
        return given

    return pay


# No template can spell a name with a space.
METERED_FILTERS = {
    "pay a fee": _meter(lambda _, fee: fee),
    "pay to read": _meter(budget.size),
    "pay to copy": _meter(costs.copied),
    "pay to search": _meter(costs.searched, opens=True),
    "pay to visit": _meter(costs.visits, opens=True),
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
        costs.checked_number(node.value)
        return node


def installed(template: nodes.Template, environment: jinja2.Environment) -> nodes.Template:
    _Installer().visit(template)
    template.set_environment(environment)
    return template
