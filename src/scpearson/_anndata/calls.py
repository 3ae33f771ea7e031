"""Calls as text, so that an error can say how to repeat one."""

from numbers import Real
from typing import Any

from .places import is_place


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple) and len(value) <= 10 and all(map(is_place, value)):
        return f"[{', '.join(map(_spelt, value))}]"
    return repr(value) if is_place(value) else str(value) if isinstance(value, Real) else "..."


def spell_call(function: Any, keywords: dict[str, Any]) -> str:
    """A call of a `pp` function as text. Defaults are left out, and arrays are `...`."""
    defaults = function.__wrapped__.__kwdefaults__
    given = [
        f", {name}={_spelt(value)}"
        for name, default in defaults.items()
        if name not in ("n_jobs", "means_out")
        and (value := keywords[name]) is not default
        and (default is None or _spelt(value) != _spelt(default))
    ]
    return f"scp.pp.{function.__name__}(adata{''.join(given)})"
