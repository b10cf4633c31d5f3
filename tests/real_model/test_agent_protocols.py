"""The official SDKs run a tool loop on a real model, through the Messages and Responses APIs."""

import pytest

from support.agents import (
    MESSAGES_WEATHER,
    RESPONSES_WEATHER,
    anthropic_client,
    messages_loop,
    responses_loop,
)

both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
QUESTION = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
DESCRIBED = {"description": "Get the current weather in a city."}


class Weather(list):
    """A tool that remembers its calls."""

    def __call__(self, name, arguments):
        self.append((name, arguments))
        return '{"temperature_celsius": 17, "sky": "clear"}'


@both_ways
async def test_a_tool_loop_through_messages(llama, start_proxy, stream):
    proxy, weather, tools = await start_proxy(llama.url), Weather(), [MESSAGES_WEATHER | DESCRIBED]
    async with anthropic_client(proxy) as client:
        counted = await client.messages.count_tokens(model="any", messages=QUESTION, tools=tools)
        first, last = await messages_loop(
            client, stream, weather, QUESTION, tools=tools, max_tokens=100, extra_body={"temperature": 0}
        )
    assert weather == [("weather", {"city": "Oslo"})]
    assert last.stop_reason == "end_turn" and "17" in last.content[0].text
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert last.usage.cache_read_input_tokens >= counted.input_tokens


@both_ways
async def test_a_tool_loop_through_responses(llama, start_proxy, stream):
    proxy, weather, tools = await start_proxy(llama.url), Weather(), [RESPONSES_WEATHER | DESCRIBED]
    async with proxy.openai() as client:
        first, last = await responses_loop(
            client, stream, weather, QUESTION, tools=tools, max_output_tokens=100, temperature=0
        )
    assert weather == [("weather", {"city": "Oslo"})]
    assert last.status == "completed" and "17" in last.output_text
    assert last.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
