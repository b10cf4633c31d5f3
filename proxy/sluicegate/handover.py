"""Stops a backend request so that the one that follows it finds the prefix cache."""

import asyncio
from time import monotonic

from .backends.stream import Stream

# A server that does not notice the half-closed connection is cut off after either of these.
_MAX_LATE_READS = 8
_MAX_SILENT_SECONDS = 5


class Redirect(Exception):
    """Raised on a token, to stop a request whose turn may go on in another."""

    def __init__(self) -> None:
        self.at = monotonic()


class HandoverStream(Stream):
    """For llama.cpp, whose cache belongs to a slot, and which frees a slot only at its next token.

    A request made before then gets another slot, and has the whole prompt read again. So on a `Redirect`,
    only our side of the connection is closed. The server closes its own once it has cancelled the task.
    """

    redirect: Redirect | None = None
    _transport: asyncio.Transport | None = None
    _late_reads = 0

    def receive(self, data: bytes) -> None:
        if self.redirect:
            self._late_reads += 1
            if self._late_reads > _MAX_LATE_READS:
                raise self.redirect
            return
        try:
            super().receive(data)
        except Redirect as redirect:
            if not (self.connection and self.connection.transport.can_write_eof()):  # TLS cannot
                raise
            self.redirect, self._transport = redirect, self.connection.transport
            self._after_read(self)
            self.resume()
            self.expect_within(_MAX_SILENT_SECONDS)
            self._transport.write_eof()

    def conclude(self) -> Redirect | None:
        """Call as soon as the request is over, however it ended."""
        if self._transport:
            self._transport.abort()  # if the reply did end, the connection would be kept for another
        return self.redirect
