"""Refuses JSON whose parsing would hold up other replies, since no other thread can run meanwhile."""

from collections.abc import Iterator

from sluicegate.core.errors import too_large
from sluicegate.core.memory import MAX_VALUES, has_emoji, marks_in, steps

from .many_values import MANY_VALUES

MAX_WIDE_TEXT_BYTES = 8 << 20  # about two million tokens


def checked_values(body: bytes) -> int:
    """How many JSON values a large body has, if they are many."""
    if len(body) > MAX_WIDE_TEXT_BYTES and any(map(has_emoji, steps(body))):
        _check_wide_texts(body)
    if len(body) <= MAX_VALUES or _total(map(marks_in, steps(body)), MANY_VALUES) <= MANY_VALUES:
        return 0
    if (values := _total(_values_in_steps(body), MAX_VALUES)) > MAX_VALUES:
        raise too_large(f"the request has more than {MAX_VALUES} JSON values")
    return values


def _check_wide_texts(body: bytes) -> None:
    size, is_wide = 0, False
    for first, *others in _between_quotes(body):
        size, is_wide = size + len(first), is_wide or has_emoji(first)
        if is_wide and size > MAX_WIDE_TEXT_BYTES:
            raise too_large(
                f"one text of the request has an emoji, and more than {MAX_WIDE_TEXT_BYTES} bytes"
            )
        if others:
            size, is_wide = len(others[-1]), has_emoji(others[-1])


def _total(counts: Iterator[int], enough: int) -> int:
    total = 0
    for count in counts:
        if (total := total + count) > enough:
            break
    return total


def _values_in_steps(body: bytes) -> Iterator[int]:
    """Only the marks outside strings count."""
    is_inside = False
    for pieces in _between_quotes(body):
        yield marks_in(b"".join(pieces[is_inside::2]))
        is_inside ^= len(pieces) % 2 == 0


def _between_quotes(body: bytes) -> Iterator[list[bytes]]:
    """For each step, what lies between the quotes that begin and end strings."""
    backslash = b""
    for step in steps(body):
        unescaped = (backslash + step).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" * unescaped.endswith(b"\\")
        yield unescaped.split(b'"')
