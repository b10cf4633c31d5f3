"""What the writer writes, every built-in family's parser reads back."""

import json

import pytest

from sluicegate_handlers import Format
from sluicegate_handlers.events import Call, Message, fold
from sluicegate_handlers.family import load_families

FAMILIES = load_families()
CALLERS = [name for name, family in FAMILIES.items() if family.calls]
TYPES = {"city": "string", "days": "integer", "hours": "array"}
TOOLS = {"weather": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "clock": {}}
CALLS = [
    ("weather", {"city": 'Ås "sør"\n<b>', "days": 2, "hours": ["6", "18"]}),
    ("clock", {}),
    ("weather", {"days": 1}),
]


def thought_in(name):
    """A format, a writer that has written a thought if it can, and that thought."""
    format = Format(FAMILIES[name])
    writer = format.writer()
    reasoning = "Plan\nit\n" if writer.may_think else ""
    if reasoning:
        writer.think(reasoning)
    return format, writer, reasoning


def read(format, text, opening=""):
    parser = format.parser(TOOLS, opening)
    return fold(parser.feed(text) + parser.finish())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_thought_and_an_answer(name):
    format, writer, reasoning = thought_in(name)
    writer.answer("It is sunny.")
    assert read(format, writer.text) == Message(reasoning, "It is sunny.")


@pytest.mark.parametrize("name", CALLERS)
def test_whole_calls(name):
    format, writer, reasoning = thought_in(name)
    syntax = format.family.calls[0]
    content = "" if syntax.at_start and not format.family.header else "One moment."
    if content:
        writer.answer(content)
    writer.calls(CALLS)
    message = read(format, writer.text)
    assert (message.reasoning, message.content) == (reasoning, content)
    assert [(call.name, json.loads(call.arguments)) for call in message.calls] == CALLS


@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize("name", CALLERS)
def test_the_model_can_go_on_from_an_opened_call(name, earlier):
    format, writer, _ = thought_in(name)
    writer.calls(CALLS[:earlier], last=False)
    writer.open_call("weather")
    opening = writer.text
    writer.arguments({"days": 3})
    writer.close_call(last=True)
    rest = writer.text.removeprefix(opening)
    assert rest.startswith(writer.arguments_opener)
    message = read(format, rest, opening)
    [call] = message.calls
    assert message == Message(calls=[Call("weather", call.arguments, complete=True)])
    assert json.loads(call.arguments) == {"days": 3}


@pytest.mark.parametrize(
    ("name", "opening", "added"),
    [
        ("hermes", "<think>\nPlan", "\n</think>\n\n"),
        ("hermes", "<think>\nPlan\n", "</think>\n\n"),
        ("hermes", "<think>\nPlan</th", "ink>\n\n"),
        ("hermes", "<think>\n\n</think>\n\n", ""),
        ("k2-horizon", "<ifm|think_fast>\nPlan", "</ifm|think_fast>"),
        ("apriel", "Here are my reasoning steps:\nPlan", "\n[BEGIN FINAL RESPONSE]\n"),
        ("granite-3", "<think>Plan", "</think><response>"),
        ("granite-3", "", ""),
        ("functionary-3.2", ">>>", "all\n"),
        ("harmony", "<|start|>assistant", "<|channel|>final<|message|>"),
        ("cohere2-moe", "<|START_THINKING|><|END_THINKING|><|START_TEXT|>", ""),
    ],
)
def test_an_answer_carries_on_from_the_opening(name, opening, added):
    writer = Format(FAMILIES[name]).writer(opening)
    writer.answer()
    assert writer.text == added
