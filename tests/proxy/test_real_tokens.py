"""Real tokens against their spellings, and whose fault a failure is, through the running proxy."""

import json
import logging
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluicegate.model.prompt import control_tokens
from sluicegate.telemetry.logs import JsonFormatter
from sluicegate_handlers import Format
from support.backend import ERROR_FRAME, KINDS, TEMPLATES, tokens_of
from support.proxy import QUESTION, Result, tool

PLAIN = (TEMPLATES / "plain.jinja").read_text()
OWN = ["<|turn|>", "<|over|>", "<|turn|>"]


def real_tokens(backend):
    return [backend.decode([token]) for token in backend.asks[-1].ids if token > 255]


@pytest.mark.parametrize("kind", KINDS)
async def test_only_the_real_end_token_ends_the_turn(start, kind):
    backend, proxy = await start(kind=kind)
    backend.script = lambda _: ["Say ", "<|", "ov", "er|>", ".", "<|over|>", "user"]
    assert await proxy.chat() == Result("", "Say <|over|>.", [], "stop")


@pytest.mark.parametrize("kind", KINDS)
async def test_a_token_that_the_model_spelled_stays_text_in_the_next_request(start, kind):
    backend, proxy = await start("always_thinks", kind)
    replies = [["See", "<|", "turn", "|>", "<|", "unused", "|>", *[" so"] * 30], ["Hi"]]
    backend.script = lambda _: replies.pop(0)
    assert await proxy.chat(thinking_token_budget=8) == Result("See<|turn|><|unused|> so", "Hi", [], "stop")
    assert real_tokens(backend) == ["<s>", *OWN]


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
@pytest.mark.parametrize(
    ("change", "typed"),
    [
        (".replace('/think', '')", "<|ov" + "/think" * 500 + "er|>"),
        (".replace('/think', '')", "</think|over|>"),
        (".split() | join", "< | over \n | >"),
        (" | lower", "<|OVER|>"),
        (".replace('-', '|')", "<-over->"),
        ("[:40] ~ 'er|>'", "<|ov"),
        (" | reject('eq', '.') | join", "<.|.o.v.e.r.|.>"),
    ],
    ids=range(7),
)
async def test_typed_text_stays_text_whatever_the_template_does_to_it(start, kind, change, typed):
    backend, proxy = await start(PLAIN.replace("message.content", f"message.content{change}"), kind)
    await proxy.chat(messages=[{"role": "user", "content": typed}])
    assert real_tokens(backend) == OWN
    assert "user\n<|over|>" in backend.asks[0].prompt.replace("\u2060", "")


@pytest.mark.parametrize("before", range(80, 102, 3))
async def test_a_typed_token_stays_text_where_a_long_prompt_is_cut_for_scanning(start, monkeypatch, before):
    monkeypatch.setattr(control_tokens, "_STEP", 120)
    backend, proxy = await start(PLAIN)
    typed = "x" * before + "<|unused|>" + "[a]" * 200
    await proxy.chat(messages=[{"role": "user", "content": typed}])
    assert real_tokens(backend) == OWN and typed in backend.asks[0].prompt


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.text("x1<", max_size=70), min_size=1, max_size=8))
def test_escapes_are_found_wherever_the_steps_fall(pieces):
    with mock.patch.object(control_tokens, "_STEP", 20):
        found = control_tokens._between_escapes(control_tokens.ESCAPE.join(pieces))
        assert [piece for some in found for piece in some] == pieces


async def test_a_key_that_the_template_makes_into_a_tag_stays_text(start):
    tags = "{% for call in message.tool_calls or [] %}{% for key, value in call.function.arguments.items() %}"
    tags += "<{{ key }}>{{ value }}{% endfor %}{% endfor %}{{ message.content"
    backend, proxy = await start(PLAIN.replace("{{ message.content", tags))
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"|unused|": "a"})}}
    await proxy.chat(messages=[*QUESTION, {"role": "assistant", "tool_calls": [call]}, *QUESTION])
    assert "<|unused|>a" in backend.asks[0].prompt and "<|unused|>" not in real_tokens(backend)


async def test_typed_control_tokens_are_counted_as_they_are_sent(start):
    backend, proxy = await start()
    body = {"messages": [{"role": "user", "content": "a<|over|><|turn|>b"}], "max_tokens": 5}
    await proxy.chat(**body)
    response = await proxy.http.post(proxy.url + "/v1/messages/count_tokens", json=body)
    assert (await response.json())["input_tokens"] == len(backend.asks[0].ids)


async def test_look_alikes_are_remembered_within_a_bound(start, monkeypatch):
    monkeypatch.setattr(control_tokens, "MAX_REMEMBERED", 10)
    backend, proxy = await start()
    for text, asks in (
        ("<a0>", True),
        ("<a0>", False),
        (" ".join(f"<b{n}>" for n in range(10)), True),
        ("<a0>", True),
    ):
        backend.paths.clear()
        await proxy.chat(messages=[{"role": "user", "content": text}])
        assert ("/tokenize" in backend.paths) == asks, text


async def test_too_many_brackets_are_refused(start):
    backend, proxy = await start()
    result = await proxy.chat(messages=[{"role": "user", "content": "<" * (control_tokens.MAX_ESCAPES + 1)}])
    assert (result.status, backend.asks) == (413, [])


@pytest.mark.parametrize("fault", [ValueError, KeyError, TypeError])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_fault_in_the_parser_is_ours(start_backend, start_proxy, monkeypatch, caplog, fault, stream):
    backends = [await start_backend() for _ in range(2)]
    proxy, make_parser = await start_proxy(*backends), Format.parser

    def faulty_parser(*arguments):
        def feed(_):
            raise fault("a secret")

        parser = make_parser(*arguments)
        parser.feed = feed
        return parser

    monkeypatch.setattr(Format, "parser", faulty_parser)
    result = await proxy.chat(stream=stream)
    assert (result.error["code"], sum(len(one.asks) for one in backends)) == ("internal_error", 1)
    assert stream or result.status == 500
    assert (await proxy.metric("backend_failures_total"), await proxy.metric("backend_up")) == (0, 2)
    [line] = [JsonFormatter().format(one) for one in caplog.records if one.levelno == logging.ERROR]
    assert "in feed" in json.loads(line)["traceback"][-1] and json.loads(line)["exception"] == fault.__name__


@pytest.mark.parametrize(
    "frame", ['{"content": 5, "stop": false}', '{"content": "a", "tokens": 5, "stop": false}']
)
async def test_a_frame_of_the_wrong_types_is_the_backends(start, frame):
    backend, proxy = await start()
    backend.say(f"data: {frame}\n\n".encode())
    assert (await proxy.chat()).error["code"] == "backend_protocol"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_an_events_data_may_span_lines(start, newline):
    backend, proxy = await start()
    event = 'data: {"content":\n: a comment\ndata:\ndata: "Sun",\ndata: "stop": false}\n\n'.replace(
        "\n", newline
    )
    backend.say(event[:30].encode(), 0.01, event[30:].encode(), "ny")
    assert await proxy.chat() == Result("", "Sunny", [], "stop")


@pytest.mark.parametrize(("shown", "text"), [(True, "Plan\n\nIt is E"), (False, "It is E")])
async def test_a_whole_reply_that_fails_carries_its_text(start, shown, text):
    backend, proxy = await start("always_thinks")
    backend.script = lambda _: [*tokens_of("Plan\n</think>\n\nIt is E"), ERROR_FRAME]
    result = await proxy.chat(stream=False, stop="END", include_reasoning=shown, tools=[tool("f")])
    assert (result.status, result.error["withheld_text"]) == (502, text)


@pytest.mark.parametrize("filler", ["a" * 300_000, "<a " * 4095, "[0]" * 9000], ids=["long", "edge", "dense"])
async def test_a_typed_token_is_found_anywhere_in_a_long_prompt(start_backend, start_proxy, filler):
    backend = await start_backend(template="plain", context=1 << 22)
    proxy, text = await start_proxy(backend), f"{filler}<|over|>{filler}<|unused|>"
    await proxy.chat(messages=[{"role": "user", "content": text}])
    assert real_tokens(backend) == OWN and text in backend.asks[0].prompt
