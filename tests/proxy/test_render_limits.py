"""A render can be stopped, and builds nothing much larger than its limit."""

import json
import sys
import tracemalloc

import pytest

from sluicegate.core.work import Abandoned, checkpoint
from sluicegate.model.prompt.history import History
from sluicegate.model.prompt.template import ChatTemplate, PromptTooLarge

LIMIT = 100_000
TOOLS = [{"type": "function", "function": {"name": "f"}}]
VARIABLES = {"n": 30_000_000, "page": "line\n" * 2000, "many": list(range(5000))}


def repeating(step, start="page"):
    loop = "{% for _ in range(12) %}{% set s.v = " + step + " %}{% endfor %}"
    return "{% set s = namespace(v=" + start + ") %}" + loop


@pytest.fixture
def at_checkpoint(monkeypatch):
    """Puts a function in the place of `checkpoint`, wherever that was imported."""

    def install(function):
        monkeypatch.setattr("sluicegate.core.work._next_look", 0)
        for name, module in list(sys.modules.items()):
            if name.startswith("sluicegate.") and vars(module).get("checkpoint") is checkpoint:
                monkeypatch.setattr(module, "checkpoint", function)

    return install


@pytest.mark.parametrize(
    "source",
    [
        *(
            f"{{% set unused = {value} %}}"
            for value in (
                "'ab' * n",
                "n * [0]",
                "[page] * 5000",
                "7 ** n",
                "5 | round(-n)",
                "[1] | tojson(indent=n)",
                "many | tojson(indent=9000)",
                "many | tojson(separators=[page, ':'])",
                "page | indent(9000)",
                "page | indent(width=page)",
                "'a' | center(n)",
                "['a'] | map('center', n) | list",
                "many | map('center', 9000) | list",
                "'a'.ljust(n)",
                "('a' | safe).center(n)",
                "'\t'.expandtabs(n)",
                "(1).to_bytes(n)",
                "page.replace('i', page)",
                "page | replace('', page)",
                "page.translate({105: page})",
                "many | join(page)",
                "page.join(many | map('string'))",
                "page | wordwrap(1, wrapstring=page)",
                "[1] | batch(n, 0) | list",
                "[1] | slice(n) | list",
                "'%30000000d' % 1",
                "'%*d' | format(n, 1)",
                "'{:{}}'.format(1, n)",
                "('{0}' * 5000).format(page)",
                "dict.fromkeys(many, page) | string",
                "dict.fromkeys(many, page) ~ ''",
                "raise_exception(dict.fromkeys(many, page))",
            )
        ),
        repeating("s.v + s.v"),
        repeating("s.v ~ s.v"),
        repeating("s.v + s.v", start="many"),
        repeating("s.v * s.v", start="n"),
        repeating("s.v | tojson | tojson", start="'\"'"),
        repeating("[s.v, s.v]") + "{{ s.v }}",
        repeating("[s.v, s.v]") + "{{ s }}",
        repeating("[s.v, s.v]") + "{{ s.v | tojson }}",
        "{% set s = namespace(v=[]) %}{% for i in many %}{% set s.v = s.v + [page ~ i] %}{% endfor %}",
        "{% set v = [] %}{% for i in many %}{% set _ = v.append(page ~ i) %}{% endfor %}",
        "{% set v = [1] %}{% for i in range(22) %}{% set _ = v.extend(v) %}{% endfor %}",
        "{% for i in many %}{{ page ~ i }}{% endfor %}",
        "{% for i in many %}{% for j in many %}literal{% endfor %}{% endfor %}",
        "{% set kept %}{% for i in many %}{{ page ~ i }}{% endfor %}{% endset %}",
        "{% for i in many %}{% filter center(9000) %}a{% endfilter %}{% endfor %}",
        "{% macro m() %}{% for i in many %}{{ page ~ i }}{% endfor %}{% endmacro %}{% set _ = m() %}",
        "{% macro m(d) %}{{ m(d - 1) if d else page }}{{ m(d - 1) if d }}{% endmacro %}{% set _ = m(12) %}",
        "{% macro m() %}{{ caller() }}{% endmacro %}{% for i in many %}{% call m() %}{{ page }}{% endcall %}"
        "{% endfor %}",
    ],
)
def test_too_much_is_refused_before_it_is_built(source):
    template = ChatTemplate(source, {}, max_characters=LIMIT)
    tracemalloc.start()
    try:
        with pytest.raises(PromptTooLarge):
            template.render([], None, VARIABLES)
        assert tracemalloc.get_traced_memory()[1] < 20 * LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "<{{ text }}>",
        "{{ '<' + text ~ '>' }}",
        "{% macro a() %}{{ text }}{% endmacro %}{% macro b() %}<{{ a() }}{% endmacro %}{{ b() }}>",
        "{% for _ in range(9) %}{% set dropped %}{{ text }}{% endset %}{% endfor %}<{{ text }}>",
        "{% filter trim %}<{{ text }}>{% endfilter %}",
        "<{{ text | replace('a', 'b') }}>",
        "{{ text | tojson }}",
    ],
)
def test_a_prompt_may_be_exactly_as_long_as_the_limit(source):
    template = ChatTemplate(source, {}, max_characters=1000)
    assert len(template.render([], None, {"text": "a" * 998})) == 1000
    with pytest.raises(PromptTooLarge, match="1000 characters"):
        template.render([], None, {"text": "a" * 999})


def test_a_large_value_is_written_as_json_writes_it():
    value = [{"number": number, "text": "é\n" * 20} for number in range(9000)]
    prompt = ChatTemplate("{{ value | tojson(indent=1) }}", {}).render([], None, {"value": value})
    assert prompt == json.dumps(value, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in many %}{% endfor %}",
        "{% for i in many if false %}{% endfor %}",
        "{% macro m(d) %}{% if d %}{{ m(d - 1) }}{{ m(d - 1) }}{% endif %}{% endmacro %}{{ m(many[12]) }}",
        "{% macro m(d) %}{% if caller and d %}{% call m(d - 1) %}{% endcall %}"
        "{% call m(d - 1) %}{% endcall %}{% endif %}{% endmacro %}{% call m(many[12]) %}{% endcall %}",
        "{{ many | select('none') | list }}",
        "{{ many | map('abs') | max }}",
        "{{ many | tojson }}",
    ],
)
def test_long_work_stops_at_a_checkpoint(source, at_checkpoint):
    template, allowed = ChatTemplate(source, {}), iter(range(1000))

    def stop_in_the_end():
        if next(allowed, None) is None:
            raise Abandoned

    at_checkpoint(stop_in_the_end)
    with pytest.raises(Abandoned):
        template.render([], None, VARIABLES)


def test_a_prompt_that_is_too_large_is_not_tried_again_with_other_tools():
    source = "{{ 'a' * n if tools and tools[0].function.description is undefined }}"
    with pytest.raises(PromptTooLarge):
        History(ChatTemplate(source, {}, max_characters=LIMIT)).render([], TOOLS, VARIABLES)


def test_adapting_a_history_can_be_stopped(at_checkpoint):
    history = History(ChatTemplate("nothing", {}))

    def stop():
        raise Abandoned

    at_checkpoint(stop)
    with pytest.raises(Abandoned):
        history.render([{"role": "user", "content": "u"}], TOOLS, {})
