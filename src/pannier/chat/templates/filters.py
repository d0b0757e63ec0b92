"""Jinja's filters as chat templates expect them. Those that can grow a text answer to the budget."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import jinja2

from pannier.chat import budget


def sized(value: Any) -> Any:
    if isinstance(value, str):
        budget.check_size(len(value))
    return value


def replace(text: Any, old: Any, new: Any, count: int = -1) -> str:
    whole, old, new = str(text), str(old), str(new)
    budget.check_size(len(whole) + whole.count(old) * len(new))
    return whole.replace(old, new, count)


@jinja2.pass_environment
def join(environment: jinja2.Environment, items: Iterable[Any], d: Any = "", attribute: str | None = None) -> str:
    texts = [str(item if attribute is None else environment.getitem(item, attribute)) for item in items]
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
    return sized(json.dumps(value, ensure_ascii=ensure_ascii, default=_as_json, **options))


def _as_json(value: Any) -> list[Any] | None:
    """Filters such as `map` give generators."""
    return None if isinstance(value, jinja2.Undefined) else list(value)


def _counted(name: str) -> Callable[..., Any]:
    """A filter whose first argument is a width or a count."""

    def counted(value: Any, count: int = 80, fill_with: Any = None) -> Any:
        budget.store([fill_with], times=count)
        return jinja2.filters.FILTERS[name](value, count, *(() if fill_with is None else (fill_with,)))

    return counted


def _escape(text: Any) -> str:
    budget.check_size(5 * len(str(text)))
    return str(jinja2.filters.do_forceescape(text))


FILTERS: dict[str, Callable[..., Any]] = {
    **{name: _counted(name) for name in ("center", "batch", "slice")},
    **dict.fromkeys(("e", "escape", "forceescape"), _escape),
    "format": _format,
    "from_json": json.loads,
    "indent": _indent,
    "join": join,
    "replace": replace,
    "safe": str,  # Jinja's own would escape HTML in any text that is added to the result
    "tojson": _to_json,
}
