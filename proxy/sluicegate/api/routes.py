"""The client protocols, by path."""

from .chat_completions import ChatCompletions
from .protocol import Reply

PROTOCOLS: dict[str, type[Reply]] = {"/v1/chat/completions": ChatCompletions}
