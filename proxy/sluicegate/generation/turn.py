"""The raw text of the assistant's turn so far, kept so that it goes back to a backend as what it was."""

import io
from collections.abc import Sequence
from typing import Any

from sluicegate.core.request import Chat
from sluicegate.model.prompt.control_tokens import ControlTokens, unescaped


class Turn:
    def __init__(self, control: ControlTokens, chat: Chat) -> None:
        self._control = control
        self._stop_ids = frozenset(chat.stop_token_ids)
        self._ignores_ends = bool(chat.sampling.get("ignore_eos"))
        self._notable_ids = control.ids | self._stop_ids if self._stop_ids else control.ids
        self._parts: list[tuple[str, frozenset[str] | None]] = []  # see `_add`
        self._ordinary = io.StringIO()  # what ordinary tokens have written since the last of those
        self._real: set[str] = set()  # the control tokens that the model has written

    def take(self, text: str, ids: Sequence[int]) -> tuple[str, bool]:
        """Add a frame. Gives its text without any token that ends the turn, and whether one did."""
        if ids and self._notable_ids.isdisjoint(ids):
            self._ordinary.write(text)
            return text, False
        spellings, ends = self._control.spellings, self._control.end_ids
        stops = [number for number in ids if number in ends or number in self._stop_ids]
        if (last := stops[0] if stops else None) is not None:
            text = self._before(last, text, ids)
        # Without ids, a token that lies whole in one frame is taken for real.
        real = [spellings[one] for one in ids if one in spellings] if ids else self._control.whole_in(text)
        self._real.update(real)
        if real:
            is_hidden = len(ids) == 1 and not text and last is None
            self._add(real[0] if is_hidden else text, frozenset(real))
        else:
            self._ordinary.write(text)
        return text, last is not None and (last in self._stop_ids or not self._ignores_ends)

    def _before(self, last: int, text: str, ids: Sequence[int]) -> str:
        """If a frame has several tokens and the last one's spelling is unknown, the backend has cut it."""
        if len(ids) == 1:
            return ""
        if not (spelling := self._control.spellings.get(last)):
            return text
        return text.removesuffix(spelling) if last == ids[-1] else text.partition(spelling)[0]

    def add(self, text: str) -> None:
        """Add the proxy's own text, in which control tokens count."""
        self._add(text, None)

    def replace(self, escaped: str) -> None:
        self._parts, self._ordinary = [(escaped, None)], io.StringIO()

    def _add(self, text: str, real: frozenset[str] | None) -> None:
        """`real` has the control tokens that count in the text. With None, it needs no escaping."""
        if self._ordinary.tell():
            self._parts.append((self._ordinary.getvalue(), frozenset()))
            self._ordinary = io.StringIO()
        self._parts.append((text, real))

    def escaped(self) -> str:
        """Most replies are never asked for again, so the escaping waits until now."""
        if not (self._parts or self._ordinary.tell()):
            return ""
        self.add("")
        parts = (text if real is None else self._control.escaped(text, real) for text, real in self._parts)
        self.replace(escaped := "".join(parts))
        return escaped

    @property
    def size(self) -> int:
        return self._ordinary.tell() + sum(len(text) for text, _ in self._parts)

    def text(self) -> str:
        return unescaped(self.escaped())

    def quoted(self, value: Any) -> Any:
        """Escape what was parsed from the turn. A control token that it also spells stays text throughout."""
        text = self.escaped()
        only_real = frozenset(token for token in self._real if self._control.escaped(token) not in text)
        return self._control.escaped(value, only_real)
