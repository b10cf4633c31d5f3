"""The response headers that tell a client what was ignored."""

import re
from collections.abc import Collection, Iterable

from .fields.undeclared import ignored_fields
from .reading import Fields


def ignored_headers(request: Fields, hosted_tools: Collection[str] = ()) -> dict[str, str]:
    """`hosted_tools` has the types of those that only the protocol's own vendor can run."""
    ignored = {"Fields": ignored_fields(request), "Tools": hosted_tools}
    return {f"X-Sluicegate-Ignored-{what}": _list(names) for what, names in ignored.items() if any(names)}


def _list(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"[^A-Za-z0-9_.-]", "_", name[:64]) for name in names))[:1024]
