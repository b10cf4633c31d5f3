"""What a `Choice` is told at its start, and the words in which it says what to do next."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from sluicegate.core.request import Chat, Constraint, Json
from sluicegate.core.settings import ModelSettings
from sluicegate.model.prompt.control_tokens import ControlTokens
from sluicegate_handlers import ReplyFormat
from sluicegate_handlers.events import Tools


class Setup(NamedTuple):
    chat: Chat
    format: ReplyFormat
    control: ControlTokens
    opening: str  # the part of the assistant's turn that the prompt holds
    held: bool  # the proxy closed a thought there, and the model may think all the same
    settings: ModelSettings
    max_withheld_bytes: int
    schemas: Tools | None = None  # the chat's, if its choices share them


class Phase(Enum):
    FREE = auto()  # the model writes as it likes
    LOOKAHEAD = auto()  # it writes on past the token limit, unseen, until a hold ends
    NAME = auto()  # it picks one of the allowed tools
    ARGUMENTS = auto()  # it writes a call's arguments, under their schema
    ANSWER = auto()  # it writes the answer, under its constraint
    REVIEW = auto()  # a turn that was withheld to its end is being validated
    OVER = auto()


class Verdict(Enum):
    """What to do with a request that is streaming."""

    GO_ON = auto()
    CHECK = auto()  # go on, and answer `Choice.check` meanwhile
    ASK_AGAIN = auto()  # stop it, for another to follow
    STOP = auto()


@dataclass(frozen=True, slots=True)
class Ask:
    """Ask a backend for what follows the prompt and `text`."""

    text: str  # escaped, where the model only spelled a control token
    constraint: Constraint | None
    max_tokens: int | None
    generated: int  # how many of the model's tokens came before
    reason: str | None  # why the reply goes on in a new request; None before its first token


@dataclass(frozen=True, slots=True)
class Check:
    """Validate a text against a schema."""

    subject: str  # what to call the text in an error
    schema: Json
    text: str
