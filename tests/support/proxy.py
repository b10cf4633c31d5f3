"""A running proxy, as a client sees it."""

import asyncio
import json
from dataclasses import dataclass, field

import openai
from prometheus_client.parser import text_string_to_metric_families

QUESTION = [{"role": "user", "content": "Weather in Oslo?"}]
THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}


def tool(name, strict=None, **properties):
    """A tool whose parameters are all required, each given by its type or its schema."""
    schemas = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(schemas)}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters} | ({"strict": True} if strict else {}),
    }


WEATHER = tool("weather", city="string")


async def eventually(condition, seconds=10):
    async with asyncio.timeout(seconds):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.005)


@dataclass
class Result:
    """The first choice of a chat completion, streamed or whole. Equal results say the same."""

    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments as text]
    finish: str | None = None
    error: dict | None = field(default=None, compare=False)
    status: int = field(default=200, compare=False)
    usage: dict | None = field(default=None, compare=False)
    keep_alives: int = field(default=0, compare=False)

    def add(self, delta, finish):
        self.reasoning += delta.get("reasoning_content") or ""
        self.content += delta.get("content") or ""
        self.finish = finish or self.finish
        for call in delta.get("tool_calls") or ():
            if "id" in call:
                self.calls.append([call["function"]["name"], ""])
            self.calls[-1][1] += call["function"]["arguments"]

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class Proxy:
    def __init__(self, url, http, service=None):
        self.url, self.http, self.service = url, http, service

    def openai(self, key="unused"):
        return openai.AsyncOpenAI(
            base_url=self.url + "/v1", api_key=key, max_retries=0, _strict_response_validation=True
        )

    async def is_ready(self):
        async with self.http.get(self.url + "/health") as response:
            return response.status == 200

    async def chat(self, into=None, headers=None, **fields):
        """Streamed unless `stream=False`. Pass `into` to watch the result grow."""
        result = into or Result()
        body = {"model": "test-model", "messages": QUESTION, "stream": True} | fields
        if body["stream"]:
            body.setdefault("stream_options", {"include_usage": True})
        async with self.http.post(self.url + "/v1/chat/completions", json=body, headers=headers) as response:
            result.status = response.status
            if response.content_type == "application/json":
                _read(result, await response.json(), "message")
                return result
            while line := await response.content.readline(max_line_length=1 << 26):
                result.keep_alives += line.startswith(b":")
                if line.startswith(b"data: {"):
                    _read(result, json.loads(line[6:]), "delta")
        return result

    async def metric(self, name, **labels):
        """The sum of the samples of `sluicegate_NAME` that have these labels."""
        async with self.http.get(self.url + "/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (
            sample for family in families for sample in family.samples if sample.name == f"sluicegate_{name}"
        )
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def _read(result, body, part):
    result.error, result.usage = body.get("error"), body.get("usage") or result.usage
    for choice in body.get("choices", ()):
        if choice["index"] == 0:
            result.add(choice[part], choice["finish_reason"])
