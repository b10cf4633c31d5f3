"""What a response template's parser reports, and when."""

import logging

import pytest

from sluicegate_handlers.events import Call, Message, fold
from sluicegate_handlers.response_template import ResponseTemplate, ResponseTemplateError
from sluicegate_handlers.response_template.delimiter import WINDOW

TOOLS = {"book": {"properties": {"code": {"type": "string"}, "nights": {"type": "integer"}}}}
CALLS = {
    "open_pattern": r"\s*\(\(run (?P<name>\w+)\)\)",
    "close": "((/run))",
    "repeats": True,
    "content": "kv-lines",
    "content_args": {"kv_sep": "="},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
JSON_CALLS = {"open": "<c>", "close": "</c>", "repeats": True, "content": "json"}
FIELDS = {
    "thinking": {"open": "((muse))", "close": ["((/muse))", "((/muse))!"]},
    "tool_calls": CALLS,
    "content": {"close": "@@over@@"},
}
BOOKING = "((run book))\ncode=007\nnights=3\n((/run))"
BOOKED = Call("book", '{"code": "007", "nights": 3}', complete=True)


def template(**fields):
    fields = {name: field for name, field in (FIELDS | fields).items() if field is not None}
    return ResponseTemplate({"start_anchor": "@@bot@@\n", "fields": fields})


def read(reply, *, tools=TOOLS, opening="", ends=("<eos>",), cut=False, **fields):
    """The message and the other events, which must be the same at every cut."""
    compiled, results = template(**fields), []
    places = range(0, len(reply) + 1, 1 + len(reply) // 100)
    for chunks in [reply, *([reply[:place], reply[place:]] for place in places)]:
        parser = compiled.parser(tools, opening, ends)
        events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(cut)
        assert parser.withheld() == ""
        results.append((fold(events), [text or kind for kind, text in events if kind in ("recovery", "end")]))
    assert all(result == results[0] for result in results)
    return results[0]


def test_a_reply_with_every_part():
    reply = f"((muse)) Plan it\n((/muse))!Booking.\n{BOOKING}\n{BOOKING}@@over@@"
    assert read(reply) == (Message("Plan it", "Booking.", [BOOKED, BOOKED]), [])


def test_text_streams_and_says_why_it_waits():
    parser = template().parser(TOOLS)
    for chunk, events, cause, withheld in [
        ("((muse))Plan", [("reasoning", "Plan")], None, ""),
        (" it ", [("reasoning", " it")], "padding", " "),
        ("((/muse))", [], "partial_marker", " ((/muse))"),
        ("Fine (", [("content", "Fine")], "partial_marker", " ("),
        ("x)((run bo", [("content", " (x)")], "open_head", "((run bo"),
        ("ok))a=1", [], "unconfirmed_call", "((run book))a=1"),
        ("((/run))", [("call", "book"), ("arguments", '{"a": "1"}'), ("call_end", "")], None, ""),
    ]:
        assert (parser.feed(chunk), parser.cause, parser.withheld()) == (events, cause, withheld)
        assert parser.in_call == (cause == "unconfirmed_call")


@pytest.mark.parametrize(
    ("opening", "thinking"),
    [("", False), ("((muse))", True), ("((muse))((/mu", True), ("((muse))((/muse))", False)],
)
def test_the_opening_sets_the_state(opening, thinking):
    assert template().parser(TOOLS, opening).thinking == thinking


def test_an_opener_that_may_still_grow_has_opened_the_thought():
    assert (
        template(thinking={"open_pattern": r"<t>\s*", "close_pattern": "</t>|$"}).parser({}, "<t>\n").thinking
    )


@pytest.mark.parametrize(
    ("opening", "reply", "message"),
    [
        ("((muse))Old", " new((/muse))Hi", Message(" new", "Hi")),
        ("Dear ", "Sir", Message(content="Sir")),
        ("a (", "b)", Message(content="b)")),
        ("((mu", "se))x", Message("x")),
        ("a<eos>", "b", Message(content="b")),
        (BOOKING, "Done", Message(content="Done")),
        (BOOKING[:20], BOOKING[20:], Message(calls=[BOOKED])),
    ],
)
def test_only_new_text_is_reported(opening, reply, message):
    assert read(reply, opening=opening) == (message, [])


def test_an_answer_in_several_regions_keeps_them_all():
    reply = "One. ((muse))x((/muse))Two.\n"
    assert read(reply)[0].content == "One. Two."
    assert read(reply, content={"repeats": True, "join": "|"})[0].content == "One.|Two."


def test_an_end_marker_ends_the_turn():
    assert read("Hi <eos>more") == (Message(content="Hi"), ["end"])
    assert read("((muse))Hm<eos>more") == (Message("Hm"), ["end"])
    assert read("Hi <eos>more", content={"close_pattern": r"\s*<eos>"}) == (Message(content="Hi"), ["end"])


def test_an_end_marker_in_a_call_is_argument_text():
    assert read("((run book))code=<eos>((/run))")[0].calls == [Call("book", '{"code": "<eos>"}', True)]


@pytest.mark.parametrize(
    ("close", "tail", "others"),
    [
        ({"close": "</c>"}, "", ["missing_closer"]),
        ({"close": "</c>"}, "<eos>", ["missing_closer"]),
        ({"close": "<eos>"}, "", []),
        ({"close": "<eos>"}, "<eos>more", ["end"]),
        ({}, "<eos>more", ["end"]),
    ],
)
def test_the_end_of_the_turn_closes_a_call(close, tail, others):
    calls = {"open": "<c>", "content": "json"} | close
    assert read('<c>[{"name": "f"}]' + tail, tool_calls=calls) == (
        Message(calls=[Call("f", "{}", True)]),
        others,
    )


@pytest.mark.parametrize("tail", ["((run bo", "((run book))", "((run book))code=007\n", BOOKING[:-1]])
@pytest.mark.parametrize("close", [r"\(\(/run\)\)", r"\(\(/run\)\)|\s*$"])
def test_a_cut_call_is_dropped(tail, close):
    calls = {key: value for key, value in CALLS.items() if key != "close"} | {"close_pattern": close}
    expected = Message(content="Hi", calls=[BOOKED]), ["markup_dropped"]
    assert read(f"Hi{BOOKING}{tail}", cut=True, tool_calls=calls) == expected


@pytest.mark.parametrize(
    ("reply", "cut"), [("((run away)x) now", False), ("((run away", False), ("f((", True)]
)
def test_a_near_miss_is_text(reply, cut):
    assert read(reply, cut=cut) == (Message(content=reply), [])


@pytest.mark.parametrize(
    "body",
    [
        "{oops",
        "7",
        '{"name": 7, "arguments": {}}',
        '{"name": "f", "parameters": {"a": 1}}',
        '{"name": "f", "arguments": "[]"}',
        '{"name": "f", "arguments": {"a": NaN}}',
        pytest.param("[" * 2000, id="deep"),
    ],
)
def test_a_call_that_does_not_parse_is_text(body):
    reply = f"Hi <c>{body}</c> there"
    assert read(reply, tool_calls=JSON_CALLS) == (Message(content=reply), ["markup_as_text"])


def test_arguments_may_be_a_json_string_and_are_always_valid_utf8():
    message, _ = read(r'<c>{"name": "f", "arguments": "{\"a\": \"é\\ud83d\"}"}</c>', tool_calls=JSON_CALLS)
    assert message.calls == [Call("f", r'{"a": "é\ud83d"}', True)]


@pytest.mark.parametrize("content", [{}, {"open": "<a>"}, None])
def test_with_no_tools_a_call_is_text(content):
    assert read(BOOKING + "<eos>", tools={}, content=content) == (Message(content=BOOKING), ["end"])


@pytest.mark.parametrize("body", ['{"k": "«, »"}', '{"k": "\\«a»}'])
def test_a_raw_string_inside_quotes_does_not_parse(body):
    content = {"content": "json", "content_args": {"string_delims": [["«", "»"]]}}
    assert read(body, content=content) == (Message(content=body), ["markup_as_text"])


def test_a_structured_answer_comes_whole():
    content = {"content": "json", "transform": "{content.say}"}
    assert read('{"say": "Hi"}', content=content) == (Message(content="Hi"), [])
    assert read('{"say": "H', content=content) == (Message(content='{"say": "H'), ["markup_as_text"])
    assert read('{"say": "H', content=content, cut=True) == (Message(), ["markup_dropped"])


def test_a_thought_that_does_not_parse_is_not_the_answer():
    thinking = {"open": "<t>", "close": "</t>", "content": "json"}
    assert read("<t>hm</t>Hi", thinking=thinking) == (Message("<t>hm</t>", "Hi"), ["markup_as_text"])


@pytest.mark.parametrize(
    ("pattern", "reply", "reasoning"),
    [
        ("<a.*?>|b", "<a b c>x", "x"),  # a later whole match must not beat an earlier partial one
        ("<|<<<", "<<<x", "<<x"),
        ("<<<|<", "<<<x", "x"),
        (r"<a\b", "<ab <a x", "x"),
        (r"<a\B", "<a <ab", "b"),
        ("<a(?!$)", "<a\nx", "x"),
        ("(?<=no )<", "yes < no <x", "x"),
        (r"<(?:ab*?)*", "<aaax", "x"),
        (r"\n +<", "a\n b\n  <x", "x"),
    ],
)
def test_patterns_match_as_they_do_on_the_whole_text(pattern, reply, reasoning):
    assert read(reply, thinking={"open_pattern": pattern}, tool_calls=None)[0].reasoning == reasoning


def test_delimiters_of_no_width_do_not_loop():
    message, _ = read("a<b", thinking={"open_pattern": "(?=<)", "close_pattern": ""}, content={})
    assert message == Message(content="a<b")


def test_a_partial_match_is_given_up_at_the_window():
    reply = "((run " + "x" * WINDOW + "))a=1((/run))"
    assert read(reply) == (Message(content=reply), [])
    parser = template().parser(TOOLS)
    assert parser.feed(reply[:WINDOW]) == [("content", reply[:WINDOW])]


def test_the_schema_types_through_references_and_keeps_every_digit():
    schema = {"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "number"}}}
    message, _ = read("((run f))a=9007199254740993((/run))", tools={"f": schema})
    assert message.calls[0].arguments == '{"a": 9007199254740993}'


@pytest.mark.parametrize("length", [0, 4090, 100_000])
def test_the_opening_follows_the_last_anchor(length):
    assert template().opening("@@bot@@\nold" * 1000 + "@@bot@@\n" + "x" * length) == "x" * length
    assert template().opening("x" * length) is None


def test_a_prefix_with_no_anchor_is_parsed_whole(caplog):
    with caplog.at_level(logging.INFO):
        assert template().parse("((/muse))Hi", prefix="((muse))secret") == {
            "thinking": "secret",
            "content": "Hi",
        }
    assert "no start anchor" in caplog.text
    assert "secret" not in caplog.text


def test_a_missing_required_field_is_an_error_only_in_the_library():
    required = {"open": "<s>", "optional": False}
    with pytest.raises(ValueError, match="required field 'score'"):
        template(score=required).parse("Hi")
    assert read("Hi", score=required) == (Message(content="Hi"), [])


def test_what_a_template_says_of_itself():
    compiled = template(
        data={"open": "<d>", "content": "json", "content_args": {"string_delims": [["«", "»"]]}}
    )
    assert (compiled.thought_open, compiled.thought_close) == (("((muse))",), ("((/muse))", "((/muse))!"))
    assert compiled.has_calls
    assert not template(tool_calls=None).has_calls
    assert {"((muse))", "((run ", "))", "((/run))", "@@over@@", "«"} <= compiled.literals


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"opne": "x"}, "unknown key 'opne'"),
        ({"close": "x", "close_pattern": "x"}, "not both"),
        ({"close": ["x", ""]}, "'close' must be a non-empty string"),
        ({"close_pattern": "("}, "'close_pattern' is not a valid regex"),
        ({"close_pattern": "(?P<n>x)"}, "group 'n'"),
        ({"join": ""}, "'join' needs 'repeats'"),
        ({"transform_each": True}, "needs 'transform'"),
        ({"transform": ["a {content}"]}, "mixes a placeholder"),
        ({"content": "yaml"}, "unknown content parser 'yaml'"),
        ({"content": "xml-inline"}, "'tag_pattern'"),
        ({"content": "xml-inline", "content_args": {"tag_pattern": "x"}}, "group named 'key'"),
        ({"content": "kv-lines", "content_args": {"kv_sep": ""}}, "'kv_sep'"),
        ({"content": "json", "content_args": {"string_delims": ["<", ">"]}}, "'string_delims'"),
    ],
)
def test_an_error_names_the_field_and_the_mistake(mistake, words):
    with pytest.raises(ResponseTemplateError, match=f"field 'extra': .*{words}"):
        template(extra={"open": "<x>"} | mistake)
