"""The client protocols, by path."""

from .chat_completions import ChatCompletions
from .messages import CountTokens, Messages
from .protocol import Reply
from .responses import Responses

PROTOCOLS: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/responses": Responses,
}
