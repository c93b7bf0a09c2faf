"""The guards of the graph that Dynamo is building. Its own filter fails on `hasattr` in PyTorch 2.8."""

import functools
import re
from contextlib import suppress
from typing import Any

from torch._dynamo.guards import _get_closure_vars

_HOOKS_OF_PARTS = re.compile(r"L\['block'\](\._modules\['[^']*'\])*\._(forward|backward)(_pre)?_hooks")


def drop_hooks_of_parts(output: Any) -> None:
    """The block checks those itself."""
    every = output.guards.inner
    output.guards.inner = type(every)(guard for guard in every if not _HOOKS_OF_PARTS.fullmatch(guard.name))


def show_cached_function(output: Any) -> bool:
    """Of the user's own; the libraries cache only what never changes."""
    names, values = {guard.name for guard in output.guards}, []
    scope = {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope}
    for name in names:
        with suppress(Exception):  # A name is the expression that a guard reads, and may be of nothing.
            values.append(eval(name, scope))
    methods = {method for name in names for method in re.findall(r"(\w+)\.__wrapped__", name)}
    values += [getattr(kind, method, None) for kind in set(map(type, values)) for method in methods]
    homes = {str(value.__module__) for value in values if type(value) is functools._lru_cache_wrapper}
    return any(home.partition(".")[0] not in ("torch", "transformers") for home in homes)
