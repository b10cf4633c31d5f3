import json

import openai

from support.proxy import tool

WEATHER = tool("get_weather", city={"type": "string", "description": "The city."})
WEATHER["function"] = {"name": "get_weather", "description": "Get the weather in a city."} | WEATHER[
    "function"
]


async def tool_loop(client, stream):
    """Two turns, and what each of them said."""
    messages, said = [{"role": "user", "content": "What is the weather in Oslo?"}], []
    for _ in range(2):
        asked = {"model": "any", "messages": messages, "tools": [WEATHER], "temperature": 0, "max_tokens": 80}
        if stream:
            async with client.chat.completions.stream(
                **asked, stream_options={"include_usage": True}
            ) as events:
                completion = await events.get_final_completion()
        else:
            completion = await client.chat.completions.create(**asked)
        choice = completion.choices[0]
        calls = choice.message.tool_calls or []
        said.append(
            {
                "content": choice.message.content or "",
                "calls": [(call.function.name, json.loads(call.function.arguments)) for call in calls],
                "finish": choice.finish_reason,
                "tokens": (completion.usage.prompt_tokens, completion.usage.completion_tokens),
            }
        )
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "12 °C, light rain"} for call in calls
        ]
        messages = [*messages, choice.message, *results]
    return said


async def test_a_tool_loop_equals_llamacpps_own_chat_endpoint(llama, start_proxy):
    proxy = await start_proxy(llama.url)
    async with openai.AsyncOpenAI(base_url=llama.url + "/v1", api_key="unused") as direct:
        expected = await tool_loop(direct, stream=False)
    assert expected[0]["calls"] == [("get_weather", {"city": "Oslo"})]
    assert "12" in expected[1]["content"]
    async with proxy.openai() as client:
        assert await tool_loop(client, stream=False) == expected
        assert await tool_loop(client, stream=True) == expected


async def test_typed_control_tokens_reach_the_model_as_text(llama, start_proxy):
    proxy = await start_proxy(llama.url)

    async def prompt_tokens(text):
        result = await proxy.chat(messages=[{"role": "user", "content": f"a {text} b"}], max_tokens=1)
        return result.usage["prompt_tokens"]

    one_token = await prompt_tokens("x")
    for typed in ("<|end_of_text|>", "<|fim_prefix|>", "<tool_call>"):
        assert await prompt_tokens(typed) > one_token + 1, typed


async def test_a_context_overflow_is_a_400(llama, start_proxy):
    proxy = await start_proxy(llama.url)
    result = await proxy.chat(messages=[{"role": "user", "content": "word " * 5000}])
    assert (result.status, result.error["code"]) == (400, "context_length_exceeded")


async def test_a_stop_string_keeps_the_usage_of_a_stream_that_never_ended(llama, start_proxy):
    proxy = await start_proxy(llama.url)
    asked = {
        "messages": [{"role": "user", "content": "Count from 1 to 20."}],
        "temperature": 0,
        "max_tokens": 60,
    }
    whole = await proxy.chat(**asked)
    stop = whole.content.split()[2]
    stopped = await proxy.chat(**asked, stop=stop)
    assert stopped.content == whole.content.partition(stop)[0]
    assert stopped.usage["prompt_tokens_details"]["cached_tokens"] > 0
