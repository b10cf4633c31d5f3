"""One streamed completion: frames in, tokens out."""

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, Protocol

from sluicegate.core.request import Json
from sluicegate.core.settings import Settings
from sluicegate.core.token import Token

from .transport.gathering import FLOOD_BYTES
from .transport.http import LOOK_SECONDS, Connection, Exchange
from .transport.sse import EventStream, malformed

_LAST_FRAMES_SECONDS = LOOK_SECONDS  # after the end, only usage and the end of the body are due
# A server that does not notice a half-closed connection is cut off after either of these.
_MAX_LATE_READS = 8
_MAX_SILENT_SECONDS = 5

type FrameReader = Callable[[Any, Stream], Sequence[Token]]
"""Gives a frame's tokens, and fills in the stream's counts and its end."""

type Flush = Callable[[Exchange | None], None]
"""Sends what was written. If the client is behind, it pauses the exchange that the tokens came from."""


class Framing(Protocol):
    def feed(self, data: bytes) -> Iterable[Any]: ...


class Listener(Protocol):
    @property
    def flush(self) -> Flush:
        """Called when all the tokens of one read have been taken, unless it ends the exchange."""

    def take(self, token: Token) -> None: ...

    def accepts_lateness(self, seconds: float) -> bool:
        """A busy process asks to read the next tokens up to so late. With 0, it will be prompt again."""


class Unheard:
    """The listener of a completion that has no client."""

    def flush(self, source: Exchange | None) -> None: ...

    def take(self, token: Token) -> None: ...

    def accepts_lateness(self, seconds: float) -> bool:
        return False


class Stream(Exchange):
    """`frees_slot_late` is for llama.cpp, whose cache belongs to a slot that it frees at its next token.

    A request made before then gets another slot, and has the whole prompt read again.
    """

    def __init__(
        self, read: FrameReader, listener: Listener, settings: Settings, frees_slot_late: bool = False
    ) -> None:
        super().__init__(settings.first_token_timeout)
        self.max_bytes = settings.max_frame_bytes
        self.produced = self.prompt_tokens = self.cached_tokens = 0
        self.ended = False  # the backend has said that the completion is whole
        self.cut = False  # by a token limit
        self.is_stopped = False  # by us
        self.is_loosened = False  # the backend was given less than the whole constraint
        self.timings: Json | None = None
        self.read, self._listener, self._frees_slot_late = read, listener, frees_slot_late
        self.frames: Framing = EventStream(self.max_bytes)
        self.began_at = self.longest_gap = 0.0  # of the first read with a token, and between later ones
        self._idle_timeout, self._interval = settings.idle_timeout, settings.stream_interval
        self._is_gathered = False
        self._late_reads = 0

    def end(self, cut: bool) -> None:
        self.ended, self.cut = True, cut
        self.expect_within(_LAST_FRAMES_SECONDS)

    def stop(self, asks_again: bool) -> None:
        """If another request follows, wait until the server has let go of this one's cache."""
        self.is_stopped = True
        if asks_again and self._frees_slot_late and self.half_close():
            self.expect_within(_MAX_SILENT_SECONDS)
        else:
            self.close()

    def receive(self, data: bytes) -> None:
        if self.status != 200 or self.is_stopped:
            return self._set_aside(data)
        now, heard_at, produced, listener = monotonic(), self.alive_at, self.produced, self._listener
        for frame in self.frames.feed(data):
            self.alive_at = now
            try:
                tokens = self.read(frame, self)
                for token in tokens:  # past here, a wrong type would look like a fault of our own
                    if type(token.text) is not str or type(sum(token.ids, token.count)) is not int:
                        raise malformed()
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
                raise malformed() from error
            for token in tokens:
                listener.take(token)
                if self.is_stopped:
                    break
            if self.is_stopped:
                break
        if not self.began_at:
            self._begin(now)
        elif self.alive_at - heard_at > self.longest_gap:
            self.longest_gap = self.alive_at - heard_at
        connection = self.connection
        if self.ended and connection and connection.is_complete:
            return  # the listener's task wakes now, and sends these tokens with the reply's end
        if self._is_gathered and connection and (writes := connection.gatherer.writes) is not None:
            writes.append(self._flush_late)
        else:
            listener.flush(self)
        if self._interval and connection:
            is_busy = connection.gatherer.is_busy(self.produced - produced, now)
            if is_busy or self._is_gathered:
                self._gather(connection, is_busy and len(data) < FLOOD_BYTES, now)

    def _flush_late(self) -> None:
        try:
            self._listener.flush(self)
        except Exception as reason:  # the tick has other streams to serve
            self.abort(reason)

    def _set_aside(self, data: bytes) -> None:
        """An error's body is kept. What comes after we have stopped is not."""
        if self.status != 200:
            return super().receive(data)
        self._late_reads += 1
        if self._late_reads > _MAX_LATE_READS:
            self.close()

    def _begin(self, now: float) -> None:
        if self.produced:
            self.began_at = now
            if not (self.ended or self.is_stopped):
                self.expect_within(self._idle_timeout)

    def _gather(self, connection: Connection, is_worth_it: bool, now: float) -> None:
        """A short reply never waits."""
        if self.ended or self.is_stopped:
            return connection.stop_gathering()
        is_due = is_worth_it and not self.paused and 0 < self.began_at <= now - self._interval
        if is_due != self._is_gathered:
            self._is_gathered = self._listener.accepts_lateness(self._interval * is_due) and is_due
        if self._is_gathered:
            connection.gatherer.add(connection, self._interval)
        else:
            connection.stop_gathering()
