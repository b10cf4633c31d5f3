"""llama.cpp takes a prompt as a string, as a list of strings and ids, or as a string with media."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import orjson

from sluicegate.backends.base import Encoded
from sluicegate.backends.prompt_text import (
    as_text,
    broken_in,
    inside_quotes,
    media_in,
    runs_of_text,
    text_of,
)
from sluicegate.core.segments import Segment, Verbatim

_MEDIA_PLACE = b"\1"  # no JSON has this byte


@dataclass(frozen=True, slots=True)
class _TurnWithIds(Encoded):
    as_string: bytes = b""  # for after a prompt with media, which can have no ids


def encoded(segments: Sequence[Segment], verbatim_ids: Mapping[str, bytes], is_start: bool) -> Encoded:
    """Verbatim text goes as its own ids, between two strings of a list."""
    if len(segments) == 1 and isinstance(only := segments[0], str):
        return Encoded(inside_quotes(only))
    if media := media_in(segments):
        text = _MEDIA_PLACE.join(map(inside_quotes, runs_of_text(segments)))
        return Encoded(text, attached=orjson.dumps([one.base64 for one in media]))
    data = b"".join(
        verbatim_ids[one.text] if isinstance(one, Verbatim) else inside_quotes(text_of(one))
        for one in segments
    )
    has_ids = any(isinstance(one, Verbatim) for one in segments)
    if has_ids and not is_start:
        return _TurnWithIds(data, has_ids, as_string=inside_quotes(as_text(segments)))
    return Encoded(data, has_ids)


def as_json(prompt: Sequence[Encoded], media_marker: str) -> list[bytes]:
    """The marker goes in only now, so that a prompt can move to a replica that has another."""
    if not prompt[0].attached:
        pieces = [b'"', *[part.data for part in prompt], b'"']
        return [b"[", *pieces, b"]"] if any(part.has_ids for part in prompt) else pieces
    marker, typed = inside_quotes(media_marker), inside_quotes(broken_in(media_marker, media_marker))
    texts = (part.as_string if isinstance(part, _TurnWithIds) else part.data for part in prompt)
    pieces = [piece for text in texts for piece in _with_markers(text.replace(marker, typed), marker)]
    return [b'{"prompt_string":"', *pieces, b'","multimodal_data":', prompt[0].attached, b"}"]


def _with_markers(text: bytes, marker: bytes) -> Iterator[bytes]:
    """As views, so that the requests of all choices share the text."""
    view, start = cast(bytes, memoryview(text)), 0
    while (place := text.find(_MEDIA_PLACE, start)) >= 0:
        yield from (view[start:place], marker)
        start = place + 1
    yield view[start:]
