"""The hold on SmolLM3-3B, behind a template that opens a thought whatever the request says."""

import aiohttp
import jinja2
import pytest

from support.proxy import THINKING_OFF

# Around the model's own template, whose instructions are what make it think. The date would change its reply.
BEFORE = "{% set enable_thinking = true %}{% macro strftime_now(_) %}01 July 2025{% endmacro %}"
AFTER = "{% if add_generation_prompt %}<think>{% endif %}"


@pytest.fixture
async def template(thinking_llama):
    async with aiohttp.ClientSession() as http, http.get(thinking_llama.url + "/props") as response:
        own = (await response.json())["chat_template"]
    return BEFORE + own.replace("{% generation %}", "").replace("{% endgeneration %}", "") + AFTER


@pytest.fixture
async def proxy(thinking_llama, start_proxy, template, tmp_path):
    (file := tmp_path / "opens.jinja").write_text(template)
    return await start_proxy(thinking_llama.url, chat_template=file, hold_lookahead_tokens=60)


async def written_by_the_model(server, template, messages):
    opened = jinja2.Template(template, trim_blocks=True, lstrip_blocks=True).render(
        messages=messages, add_generation_prompt=True
    )
    body = {"prompt": opened + "\n</think>\n\n", "temperature": 0, "n_predict": 60}
    async with aiohttp.ClientSession() as http, http.post(server.url + "/completion", json=body) as response:
        reply = await response.json()
    assert reply["stop_type"] == "eos", reply["content"]
    return reply["content"]


@pytest.mark.parametrize(
    ("question", "closes_again"), [("What is the capital of Norway? One word.", True), ("Hi", False)]
)
async def test_a_held_reply_is_what_the_model_wrote_rightly_labelled(
    thinking_llama, proxy, template, question, closes_again
):
    messages = [{"role": "user", "content": question}]
    raw = await written_by_the_model(thinking_llama, template, messages)
    assert raw.startswith("</think>") == closes_again, raw
    answer = raw.removeprefix("</think>").strip()
    fields = {"messages": messages, "temperature": 0, **THINKING_OFF}
    result = await proxy.chat(**fields)
    assert (result.reasoning, result.content.strip(), result.finish) == ("", answer, "stop")
    outcome = "blank" if closes_again else "answer"
    assert await proxy.metric("hold_duration_seconds_count", cause="closed_thought", outcome=outcome) == 1

    cut = await proxy.chat(max_tokens=1, **fields)
    assert (cut.finish, cut.usage["completion_tokens"], cut.reasoning) == ("length", 1, "")
    assert answer.startswith(cut.content) and bool(cut.content) != closes_again
