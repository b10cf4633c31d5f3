"""The soak's heavy requests. A kind is made at a scale, where 1 is large but usual."""

import base64
import json
import zlib
from dataclasses import dataclass, field

from support.backend.base import TEMPLATES
from support.proxy import tool

MIB = 1 << 20
SOURCE = 'def read(path):\n    return {"path": path, "rows": [1, 2, 3]}  # <b>naïve</b>\n' * 140
# Some real templates look through the whole history for each message, as this one does `steps` times.
SLOW_TEMPLATE = (
    "{% for _ in range(steps | default(0)) %}{% for _ in range(1000) %}{% endfor %}{% endfor %}"
    + (TEMPLATES / "always_thinks.jinja").read_text()
)
REFERRING_SCHEMA = {"$defs": {"answer": {"type": "object"}}, "$ref": "#/$defs/answer"}


@dataclass
class Request:
    body: bytes
    path: str = "/v1/chat/completions"
    headers: dict = field(default_factory=dict)


def request(path, **fields):
    return Request(json.dumps({"model": "test-model"} | fields, ensure_ascii=False).encode(), path)


def chat(content="Hi", **fields):
    return request("/v1/chat/completions", **{"messages": [{"role": "user", "content": content}]} | fields)


def tools(count):
    return [tool(f"tool_{number}", path="string", line="integer") for number in range(count)]


def agent(scale):
    messages = [{"role": "user", "content": "Fix the bug."}]
    for number in range(40 * scale):
        call = {"id": f"call_{number}", "function": {"name": "tool_0", "arguments": '{"path": "a.py"}'}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": SOURCE})
    return chat(messages=messages, tools=tools(40 * scale))


def turns(count, text="Go on."):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number in range(count + 1)]


def images(count):
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(MIB)).decode()
    return chat([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}] * count)


def answer_in(schema):
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return chat(response_format=format, reasoning_effort="none")


def endless_schema():
    levels = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    return answer_in({"$defs": levels | {"40": {}}, "$ref": "#/$defs/0"})


def packed_gibibyte():
    packer = zlib.compressobj()
    first, later = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return Request(first + later * 1023, headers={"Content-Encoding": "deflate"})


KINDS = {
    "an agent's history": agent,
    "one message, with an emoji": lambda scale: chat("lorem ipsum " * 40_000 * scale + "🙂"),
    "short messages": lambda scale: chat(messages=turns(2000 * scale)),
    "short messages, by Messages": lambda scale: request(
        "/v1/messages", messages=turns(2000 * scale), max_tokens=9
    ),
    "short messages, by Responses": lambda scale: request("/v1/responses", input=turns(2000 * scale)),
    "typed control tokens": lambda scale: chat("a <|over|> b <|c " * 2000 * scale),
    "tools": lambda scale: chat(tools=tools(200 * scale)),
    "choices": lambda scale: chat("lorem ipsum " * 40_000, n=6 * scale, tools=tools(100)),
    "images": lambda scale: images(2 * scale),
    "a long whole reply": lambda scale: chat(f"Write {1000 * scale} words", n=4),
    "a slow template": lambda scale: chat(model="slow", chat_template_kwargs={"steps": 200 * scale}),
    "a large schema": lambda scale: answer_in(
        {"properties": {f"p{n}": {"type": "string"} for n in range(50 * scale)}}
    ),
    "token ids, relayed": lambda scale: request("/v1/completions", prompt=list(range(30_000 * scale))),
}

# Each with the status that it should get.
EXTREMES = {
    "the longest history": (lambda: agent(22), 200),
    "the longest message": (lambda: chat("x" * 15 * MIB), 200),
    "the longest messages, with an emoji": (lambda: chat(messages=turns(1, "x" * 7_800_000 + "🙂")), 200),
    "the longest code, with an emoji": (lambda: chat(messages=turns(1, SOURCE * 450 + "🙂")), 200),
    "the most messages": (lambda: chat(messages=turns(80_000)), 200),
    "the most tools and choices": (lambda: chat(tools=tools(2048), n=64), 200),
    "the most token ids, relayed": (lambda: request("/v1/completions", prompt=list(range(1_900_000))), 200),
    "the most mistakes": (lambda: chat(messages=[{}] * 120_000), 400),
    "a schema with no end": (endless_schema, 502),
    "too long a prompt": (lambda: chat("x" * 20 * MIB), 413),
    "too long a text, with an emoji": (lambda: chat("x" * 31 * MIB + "🙂"), 413),
    "too many bytes": (lambda: Request(b" " * 64 * MIB), 413),
    "1 GiB when unpacked": (packed_gibibyte, 413),
    "too many values": (lambda: Request(b'{"messages": [' + b"[]," * 10_000_000 + b"[]]}"), 413),
    "too deep": (lambda: Request(b'{"messages": ' + b"[" * 200_000), 400),
}
