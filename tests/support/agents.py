"""The Messages and Responses APIs, as their official SDKs and as raw events show them."""

import json

import anthropic

from .proxy import QUESTION, WEATHER

PARAMETERS = WEATHER["function"]["parameters"]
MESSAGES_WEATHER = {"name": "weather", "input_schema": PARAMETERS}
RESPONSES_WEATHER = {"type": "function", "name": "weather", "parameters": PARAMETERS}
BODIES = {
    "chat/completions": {"model": "test-model", "messages": QUESTION},
    "messages": {"model": "test-model", "messages": QUESTION, "max_tokens": 1000},
    "responses": {"model": "test-model", "input": QUESTION},
}


def call(name, **arguments):
    """A call as the hermes template writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def anthropic_client(proxy, key="unused"):
    return anthropic.AsyncAnthropic(
        base_url=proxy.url, api_key=key, max_retries=0, _strict_response_validation=True
    )


async def message(client, stream, **fields):
    fields = BODIES["messages"] | fields
    if not stream:
        return await client.messages.create(**fields)
    async with client.messages.stream(**fields) as events:
        return await events.get_final_message()


async def response(client, stream, **fields):
    fields = BODIES["responses"] | fields
    if not stream:
        return await client.responses.create(**fields)
    async with client.responses.stream(**fields) as events:
        return [event async for event in events][-1].response


async def post(proxy, route, **fields):
    """The status, the headers, and the body or the list of events."""
    body = BODIES.get(route.partition("?")[0], {}) | fields
    async with proxy.http.post(f"{proxy.url}/v1/{route}", json=body) as reply:
        if reply.content_type == "application/json":
            return reply.status, reply.headers, await reply.json()
        return reply.status, reply.headers, [event async for event in events_of(reply)]


async def events_of(reply):
    name = None
    async for line in reply.content:
        if line.startswith(b"event: "):
            name = line[7:].decode().strip()
        elif line.startswith(b"data: {"):
            event = json.loads(line[6:])
            assert event.get("type") == name
            yield event


async def events_with_pause(proxy, route, gate, is_time, **fields):
    """The events of a stream whose backend waits at `gate` until `is_time(events so far)`."""
    events = []
    async with proxy.http.post(
        f"{proxy.url}/v1/{route}", json=BODIES[route] | fields | {"stream": True}
    ) as reply:
        async for event in events_of(reply):
            events.append(event)
            if is_time(events):
                gate.set()
    return events


async def messages_loop(client, stream, run, question=QUESTION, **fields):
    """Every reply of a tool loop. `run(name, arguments)` gives a call's result."""
    history, replies = list(question), []
    while len(replies) < 5:
        replies.append(reply := await message(client, stream, messages=history, **fields))
        if reply.stop_reason != "tool_use":
            break
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": run(block.name, block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return replies


async def responses_loop(client, stream, run, question=QUESTION, **fields):
    history, replies = list(question), []
    while len(replies) < 5:
        replies.append(reply := await response(client, stream, input=history, **fields))
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": run(item.name, json.loads(item.arguments)),
            }
            for item in reply.output
            if item.type == "function_call"
        ]
        if not results:
            break
        history += [*reply.output, *results]
    return replies
