"""Jinja as chat templates expect it, in a sandbox that also answers to the budget of time and size."""

import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pannier.chat import budget
from pannier.chat.templates import filters
from pannier.errors import InvalidRequestError

_MAX_INTEGER_BITS = 4096
_PADDING_METHODS = {"center", "ljust", "rjust", "zfill"}
_UNMETERED_METHODS = {"expandtabs", "translate", "encode", "to_bytes", "fromkeys"}
_UNMETERED_FILTERS = ("wordwrap", "urlize", "pprint")
_STORING_METHODS = {"append", "extend", "insert", "update", "setdefault"}
_DICT_METHODS = frozenset(dir(dict))


def compile_template(source: str) -> jinja2.Template:
    tree = _Metering().visit(_ENVIRONMENT.parse(source))
    return _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))


class _Metering(NodeTransformer):
    """Puts checks where the sandbox has no hook: in loops, on `~` and on literal containers."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_check_time", node), lineno=node.lineno))
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _filtered(self.generic_visit(node), "_check_size", node)

    def visit_List(self, node: nodes.Literal) -> nodes.Node:
        names = list(node.find_all(nodes.Name))
        if not names or any(name.ctx != "load" for name in names):
            return node
        return _filtered(self.generic_visit(node), "_store", node)

    visit_Tuple = visit_Dict = visit_List


def _filtered(value: nodes.Node, name: str, place: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=place.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks what a model is trained on, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Formatter(SandboxedFormatter):
    _size = 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._size += budget.written_width(format_spec) + len(str(value))
        budget.check_size(self._size)
        return super().format_field(value, format_spec)


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size, limit = [], 0, budget.max_chars()
        for piece in pieces:
            kept.append(piece)
            if (size := size + len(piece)) > limit:
                break
        budget.check_size(size)
        return "".join(kept)

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja would rewrite the traceback, which nobody sees and which takes a second after a deep recursion."""
        raise

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Nearly all lookups are like `message.role` or `ns.found`, for which the sandbox's own way is slow.
        if type(obj) is dict and attribute not in _DICT_METHODS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _UNMETERED_METHODS and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget.check_time()
        method = getattr(function, "__wrapped__", function)
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", None)
        if isinstance(owner, str):
            if name == "replace":
                return filters.replace(owner, *args)
            if name == "join":
                return filters.join(self, args[0], owner)
            if name == "format":
                return _Formatter(self).vformat(owner, args, kwargs)
            if name == "format_map":
                return _Formatter(self).vformat(owner, (), args[0])
            if name in _PADDING_METHODS:
                budget.check_size(args[0])
        elif name in _STORING_METHODS:
            budget.store(args)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            if isinstance(left, list | tuple):
                budget.store(min(left, right, key=len))
            return filters.sized(left + right)
        if operator == "%" and isinstance(left, str):
            budget.check_format(left, right if isinstance(right, tuple) else [right])
        elif operator != "%" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise OverflowError(f"a number of more than {_MAX_INTEGER_BITS} bits")
        elif operator == "*" and isinstance(right, int):
            budget.store(left, times=right)
        elif operator == "*" and isinstance(left, int):
            budget.store(right, times=left)
        return super().call_binop(context, operator, left, right)


def _strftime_now(pattern: str) -> str:
    budget.check_format(pattern, ())
    return datetime.now().strftime(pattern.replace("%-", "%#") if sys.platform == "win32" else pattern)  # no padding


def _refuse(reason: Any) -> NoReturn:
    raise InvalidRequestError(f"the model's template refuses these messages: {reason!s:.300}")


def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # folding constants would run a template while it is compiled
        extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do", _GenerationTag],
    )
    environment.filters.update(
        filters.FILTERS,
        _check_time=jinja2.pass_context(lambda context, value: budget.check_time()),
        _check_size=filters.sized,
        _store=budget.store,
    )
    for name in _UNMETERED_FILTERS:
        del environment.filters[name]
    del environment.globals["lipsum"]
    environment.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
    return environment


_ENVIRONMENT = _environment()
