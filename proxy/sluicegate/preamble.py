"""The sentence that a model may write before a call, where an answer would have to fit a schema."""

from sluicegate_handlers.events import REASONING, Event

from .generation import Generation

_MAX_TOKENS = 100
_JSON_BEGINNINGS = ("{", "[", "`")


class Preamble:
    """Its tokens are wasted if no call follows, so it gets at most a quarter of those that are left."""

    def __init__(self, generation: Generation) -> None:
        self.text = ""
        self._usage, self._meter = generation.usage, generation.output.meter
        self._limit = generation.job.chat.max_tokens
        self._last_token = 0

    def takes(self, text: str) -> bool:
        """Withhold more of it. False if it can only be the answer."""
        if not self.text:
            used = self._usage.completion
            allowed = min(_MAX_TOKENS, (self._limit - used) // 4) if self._limit else _MAX_TOKENS
            self._last_token = used + allowed
        self.text += text
        self._meter.update("unconfirmed_call", text, [])
        return self._usage.completion < self._last_token and not self.text.lstrip().startswith(
            _JSON_BEGINNINGS
        )

    def release(self) -> list[Event]:
        """A call has come. As content, the text would break the schema."""
        text, self.text = self.text, ""
        self._meter.end("reasoning")
        return [(REASONING, text)] if text.strip() else []

    def drop(self) -> None:
        self._meter.end("markup")
