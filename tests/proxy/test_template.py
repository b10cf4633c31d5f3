import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from sluicegate.model.prompt.template import ChatTemplate, TemplateFailure

MESSAGES = [{"role": "user", "content": "Grüezi <b>", "tags": ["a"]}]
TOOLS = [{"type": "function", "function": {"name": "ping"}}]


def render(source: str, tools: list[dict[str, Any]] | None = None, **variables: Any) -> str:
    return ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES, tools, variables)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ add_generation_prompt }}{{ tools }}{{ documents }}", "<s>TrueNoneNone"),
        ("  {% if true %}\nline\n  {% endif %}\n", "line\n"),
        ("{{ messages[0].content | tojson }}", '"Grüezi <b>"'),
        ("{{ 'ü' | tojson(ensure_ascii=true) }}", '"\\u00fc"'),
        ("{{ {'b': 1, 'a': 2} | tojson(separators=[',', ':'], sort_keys=true) }}", '{"a":2,"b":1}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("{{ [{'b': 'ü', 'a': 1}, [2], none] | tojson(sort_keys=true) }}", '[{"a": 1, "b": "ü"}, [2], null]'),
        ("{{ [{}, {}] | tojson(separators=[';', ':']) }}{{ [{}] | tojson(indent=0) }}", "[{};{}][\n{}\n]"),
        ("{{ messages | map(attribute='role') | tojson }}", '["user"]'),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", "21"),
        ("{% set s = namespace(values=1) %}{% set s.b = 2 %}{{ s.values }}{{ s['b'] }}{{ s.c }}", "12"),
        ("{% macro m(a, b=0) %}{{ a + b }}{% endmacro %}{% for n in [1] %}{{ m(n, b=2) }}{% endfor %}", "3"),
        ("{% set d = dict(items=1) %}{{ d['items'] }} {{ d.items() | list }}", "1 [('items', 1)]"),
        ("{{ messages[0].absent is defined }} {{ messages[0]['absent'] is defined }}", "False False"),
        ("{{ '{0.role}'.format(messages[0]).upper() }}", "USER"),
    ],
)
def test_the_dialect_of_chat_templates(source: str, expected: str) -> None:
    assert render(source) == expected


def test_the_date_is_available() -> None:
    assert re.fullmatch(r"\d{4}-\d\d", render("{{ strftime_now('%Y-%m') }}"))


def test_variables_override_special_tokens_but_not_the_conversation() -> None:
    assert render("{{ bos_token }}{{ messages | length }}", bos_token="^", messages=[]) == "^1"


def test_variables_are_the_names_read_from_outside() -> None:
    template = ChatTemplate("{% set own = 1 %}{{ own }}{{ effort }}{{ range(messages | length) }}", {})
    assert template.variables == {"effort", "messages"}


def test_no_tools_are_none_unless_the_template_loops_over_them() -> None:
    assert render("{{ tools is none }}", []) == "True"
    assert render("[{% for tool in tools %}?{% endfor %}]", []) == "[]"


def test_a_template_that_reads_functions_gets_them_as_text() -> None:
    functions, date = render("{{ functions + '|' + datetime }}", TOOLS).split("|")
    assert json.loads(functions) == [{"name": "ping"}]
    assert re.fullmatch(r"\w+ \d\d \d{4}", date)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "line 2"),
        ("{{ 1 | no_such_filter }}", "no_such_filter"),
        ("{% break %}", "outside loop"),
        ("{{ raise_exception('Not like that') }}", "^Not like that$"),
        ("{{ messages[0].absent.deeper }}", "no attribute 'absent'"),
        ("{{ absent | tojson }}", "not JSON serializable"),
        ("{{ 'a' + 1 }}", "concatenate"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ ''.__class__.__name__ }}", "unsafe"),
        ("{{ messages[0]['__class__'].__name__ }}", "unsafe"),
        ("{{ '{0.__class__.__name__}'.format(messages) }}", "unsafe"),
        ("{{ namespace().__class__.__name__ }}", "__class__"),
        ("{{ dict.clear(messages[0]) }}", "clear"),
        ("{{ messages[0]['cle' + 'ar']() }}", "unsafe"),
    ],
)
def test_every_failure_carries_its_message(source: str, message: str) -> None:
    with pytest.raises(TemplateFailure, match=message):
        render(source)


@pytest.mark.parametrize(
    "change",
    [
        "{% set _ = messages.append(1) %}",
        "{% set _ = messages[0].tags.pop() %}",
        "{% set _ = tools[0].function.update(name='pong') %}",
        "{% set _ = extra.clear() %}",
        "{% set first = messages[0] %}{% set first.content %}other{% endset %}",
    ],
)
def test_a_template_changes_only_its_own_copies(change: str) -> None:
    show = "{{ messages }}{{ tools }}{{ extra }}"
    inputs = (MESSAGES, TOOLS, {"extra": [1]})
    given = copy.deepcopy(inputs)
    assert ChatTemplate(change + show, {}).render(*given) != ChatTemplate(show, {}).render(*inputs)
    assert given == inputs


def test_renders_share_no_state() -> None:
    template = ChatTemplate("{% set seen = [] %}{% set _ = seen.append(n) %}{{ seen | tojson }}", {})
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(lambda n: template.render(MESSAGES, [], {"n": n}), range(200)))
    assert prompts == [f"[{n}]" for n in range(200)]
