"""A tiny completion of the proxy's own, which shows what a server does."""

from sluicegate.backends.stream import FrameReader, Stream, Unheard
from sluicegate.core.request import Constraint
from sluicegate.core.settings import Settings
from sluicegate.core.token import Token

WORD = "zq7"  # no model writes this unless it is made to
ONLY_CHOICE, ONLY_VALUE = Constraint(choices=[WORD]), Constraint({"type": "string", "enum": [WORD]})


class Trial(Unheard):
    def __init__(self, read: FrameReader) -> None:
        self.stream = Stream(read, self, Settings.model_construct(first_token_timeout=120))
        self.tokens: list[Token] = []
        self.knew_prompt_at_once = False  # its size came with the first token

    def take(self, token: Token) -> None:
        if not self.tokens:
            self.knew_prompt_at_once = self.stream.prompt_tokens > 0
        self.tokens.append(token)

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def ids(self) -> list[int]:
        return [number for token in self.tokens for number in token.ids]
