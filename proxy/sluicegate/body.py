"""Reads a request's body, within the limits that keep one request from holding up the others."""

import asyncio

from aiohttp import web

from .errors import ApiError
from .model import compute
from .settings import Settings

# Parsing costs by the value, not by the byte, and no other thread can run meanwhile.
MAX_CHAT_VALUES = 250_000
MAX_RELAYED_VALUES = 2_000_000  # a prompt may come as token ids


async def read_body(request: web.Request, settings: Settings, max_values: int) -> bytes:
    too_large = f"the request is larger than {settings.max_body_bytes} bytes"
    if (request.content_length or 0) > settings.max_body_bytes:
        raise _too_large(too_large)
    try:
        async with asyncio.timeout(settings.idle_timeout):
            body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise _too_large(too_large) from None
    except TimeoutError:
        raise ApiError(
            "the request's body did not arrive in time", status=408, code="request_timeout"
        ) from None
    except web.RequestPayloadError:
        raise ApiError("the request's body cannot be decoded", code="invalid_body") from None
    if len(body) > max_values and await compute(len(body), _has_more_values, body, max_values):
        raise _too_large(f"the request has more than {max_values} JSON values")
    return body


def _too_large(message: str) -> ApiError:
    return ApiError(message, status=413, code="request_too_large")


def _has_more_values(body: bytes, limit: int) -> bool:
    if _marks_in(body) <= limit:
        return False
    # Only the marks outside strings count. A value has at most four quotes, with those of its key.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    return unescaped.count(b'"') > 4 * limit or _marks_in(b"".join(unescaped.split(b'"')[::2])) > limit


def _marks_in(text: bytes) -> int:
    """One of these comes before each value."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")
