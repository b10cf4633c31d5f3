"""Rewrites a conversation to suit a template's traits.

Nothing here changes its input. A message is rewritten from what precedes it and from its neighbours, so a
longer history keeps the prefix of a shorter one.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from sluicegate.core.work import checkpoint, paced

from .exchanges import CallWriter, Exchange, ExchangeWriter, joined, paired
from .template import Message
from .traits import Traits

_INSTRUCTION_ROLES = ("system", "developer")


def adapt(
    messages: Sequence[Message], traits: Traits, write_calls: CallWriter | None = None
) -> list[Message]:
    writer = ExchangeWriter(traits, write_calls)
    turns: list[Message] = []
    for item in paired(messages):
        checkpoint()
        if isinstance(item, Exchange):
            turns += writer.exchange(item)
        else:
            turns.append(writer.result(item, None) if item["role"] == "tool" else item)
    if traits.roles_that_drop_thoughts:
        turns = _with_loop_unbroken(turns, traits)
    turns = _with_opening_user(_fit_instructions(turns, traits), traits)
    if traits.must_alternate:
        turns = _alternating(turns, traits)
    return [_fit_fields(message, traits) for message in paced(turns)]


def _is_instruction(message: Message) -> bool:
    return message["role"] in _INSTRUCTION_ROLES


def _with_loop_unbroken(messages: list[Message], traits: Traits) -> list[Message]:
    """Instructions that would cost a tool loop its thoughts join the result before them."""
    fitted: list[Message] = []
    has_thought = False
    for are_instructions, group in groupby(enumerate(messages), lambda item: _is_instruction(item[1])):
        checkpoint()
        positions, run = zip(*group, strict=True)
        following = messages[positions[-1] + 1 : positions[-1] + 2]
        if (
            are_instructions
            and has_thought
            and fitted[-1]["role"] == "tool"
            and not any(message["role"] == "user" for message in following)
            and any(message["role"] in traits.roles_that_drop_thoughts for message in run)
        ):
            fitted[-1] = _merged([fitted[-1], *run])
            continue
        for message in run:
            has_thought = message["role"] != "user" and (
                has_thought or bool(message.get("reasoning_content"))
            )
        fitted += run
    return fitted


def _fit_instructions(messages: list[Message], traits: Traits) -> list[Message]:
    """Instructions stay where they are, under the nearest role that the template shows there."""
    fitted: list[Message] = []
    joining: defaultdict[int, list[Message]] = defaultdict(list)
    leading = True
    for message in messages:
        role = message["role"]
        if role not in _INSTRUCTION_ROLES:
            leading = False
            fitted.append(message)
            continue
        checkpoint()
        if not (traits.takes_late_developer if fitted else traits.takes_developer):
            role = "system"
        if role == "system" and leading and fitted and not traits.takes_several_systems:
            joining[len(fitted) - 1].append(message)
            continue
        if role == "system" and not (traits.takes_system if leading else traits.takes_late_system):
            role = "user"
        fitted.append({**message, "role": role})
    for index, others in joining.items():
        fitted[index] = _merged([fitted[index], *others])
    return fitted


def _with_opening_user(messages: list[Message], traits: Traits) -> list[Message]:
    roles = [message["role"] for message in messages]
    start = next((index for index, role in enumerate(roles) if role not in _INSTRUCTION_ROLES), len(roles))
    opens_without_user = start < len(roles) and roles[start] != "user"
    if (traits.needs_user and "user" not in roles) or (traits.needs_user_first and opens_without_user):
        return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]
    return messages


def _alternating(messages: list[Message], traits: Traits) -> list[Message]:
    """Templates that demand alternation leave calls and results out of the count, if they know of them."""
    fitted: list[list[Message]] = []
    last_role, is_adjacent = "assistant", False
    for message in messages:
        checkpoint()
        role = message["role"]
        counts = role in ("user", "assistant") and not (message.get("tool_calls") and traits.renders_calls)
        if counts and role == last_role:
            if is_adjacent:
                fitted[-1].append(message)
                continue
            fitted.append([{"role": "assistant" if role == "user" else "user", "content": ""}])
        last_role, is_adjacent = role if counts else last_role, counts
        fitted.append([message])
    return [_merged(same) for same in fitted]


def _fit_fields(given: Message, traits: Traits) -> Message:
    message = dict(given)
    if message["role"] == "assistant":
        reasoning = message.get("reasoning_content", "" if traits.needs_reasoning else None)
        if reasoning is not None:
            # transformers, too, offers past reasoning under both of the first two names.
            message["reasoning_content"] = message["thinking"] = message[traits.reasoning_field] = reasoning
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)  # Many templates take the key's presence to mean a call.
            message["content"] = message["content"] or traits.blank
        elif traits.needs_null_with_calls and not message["content"]:
            message["content"] = None
    if message["role"] in traits.roles_with_parts and message["content"] is not None:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return given if message == given else message


def _merged(messages: list[Message]) -> Message:
    """One message with all their texts. Of any other field, the first is kept."""
    if len(messages) == 1:
        return messages[0]
    fields = {key: value for message in reversed(messages) for key, value in message.items()}
    return fields | {"content": joined(*(message["content"] for message in messages))}
