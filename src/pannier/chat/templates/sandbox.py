"""Jinja as chat templates expect it, in a sandbox that also answers to the budget of time and size."""

import json
import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pannier.chat import budget
from pannier.errors import InvalidRequestError

_MAX_INTEGER_BITS = 4096
_PADDING_METHODS = {"center", "ljust", "rjust", "zfill", "expandtabs", "translate", "encode", "to_bytes", "fromkeys"}
_PADDING_FILTERS = ("center", "wordwrap", "batch", "slice", "urlize", "pprint", "e", "escape", "forceescape")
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
        return attr not in _PADDING_METHODS and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget.check_time()
        method = getattr(function, "__wrapped__", function)
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", None)
        if isinstance(owner, str):
            if name == "replace":
                return _replace(owner, *args)
            if name == "join":
                return _join(args[0], owner)
            if name in ("format", "format_map"):
                budget.check_format(owner, [*args, *kwargs.values()])
        elif name in _STORING_METHODS:
            budget.store(args)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            if isinstance(left, list | tuple):
                budget.store(min(left, right, key=len))
            return _sized(left + right)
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


def _sized(value: Any) -> Any:
    if isinstance(value, str):
        budget.check_size(len(value))
    return value


def _replace(text: Any, old: Any, new: Any, count: int = -1) -> str:
    whole, old, new = str(text), str(old), str(new)
    budget.check_size(len(whole) + whole.count(old) * len(new))
    return whole.replace(old, new, count)


def _join(items: Iterable[Any], d: Any = "", attribute: str | None = None) -> str:
    texts = [str(item if attribute is None else _ENVIRONMENT.getitem(item, attribute)) for item in items]
    budget.check_size(sum(map(len, texts)) + len(texts) * len(str(d)))
    return str(d).join(texts)


def _indent(text: Any, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    budget.check_size((str(text).count("\n") + 1) * (len(width) if isinstance(width, str) else width))
    return jinja2.filters.do_indent(str(text), width, first, blank)


def _format(pattern: Any, *args: Any, **kwargs: Any) -> str:
    budget.check_format(str(pattern), [*args, *kwargs.values()])
    return str(pattern) % (kwargs or args)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> Any:
    """The `tojson` that models were trained with: Jinja's own sorts keys and escapes HTML."""
    if (indent or 0) > 16 or any(len(separator) > 16 for separator in separators or ()):
        raise ValueError("tojson takes an indent and separators of at most 16 characters")
    options: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return _sized(json.dumps(value, ensure_ascii=ensure_ascii, default=_as_json, **options))


def _as_json(value: Any) -> list[Any] | None:
    """Filters such as `map` give generators."""
    return None if isinstance(value, jinja2.Undefined) else list(value)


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
    filters: dict[str, Callable[..., Any]] = {
        "_check_time": jinja2.pass_context(lambda context, value: budget.check_time()),
        "_check_size": _sized,
        "_store": budget.store,
        "format": _format,
        "from_json": json.loads,
        "indent": _indent,
        "join": _join,
        "replace": _replace,
        "safe": str,  # Jinja's own would escape HTML in any text that is added to the result
        "tojson": _to_json,
    }
    environment.filters.update(filters)
    for name in _PADDING_FILTERS:
        del environment.filters[name]
    del environment.globals["lipsum"]
    environment.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
    return environment


_ENVIRONMENT = _environment()
