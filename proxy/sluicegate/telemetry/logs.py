"""Logs as one JSON object a line."""

import contextlib
import logging
import os
import queue
import select
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime

import orjson

MAX_BACKLOG_BYTES = 1 << 20
_GATHER_SECONDS = 0.05  # waking a thread for each line would cost more than the line
_LAST_WORDS_SECONDS = 1

dropped_lines = 0  # a process has one log


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        # An exception's message may quote a request, so only its place is kept.
        if record.exc_info and record.exc_info[0]:
            line["exception"] = record.exc_info[0].__name__
            line["traceback"] = traceback.format_tb(record.exc_info[2])
        return orjson.dumps(line).decode()


class _Backlog(logging.Handler):
    """Keeps lines for a thread to write, and drops those for which it has no room."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.setFormatter(JsonFormatter())
        self._descriptor = descriptor
        self._waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # an empty line says to end
        # Each count has one writer: the first two `emit`, under the handler's lock, and the rest the thread.
        self._bytes_given = self._dropped = self._bytes_taken = self._dropped_and_told = 0
        self._writer = threading.Thread(target=self._write, name="logs", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record).encode() + b"\n"
        except Exception:
            line = b""
        if line and self._bytes_given - self._bytes_taken < MAX_BACKLOG_BYTES:
            self._bytes_given += len(line)
            self._waiting.put(line)
        else:
            self._dropped += 1
            _count_dropped(1)

    def finish(self) -> None:
        self._waiting.put(b"")
        self._writer.join(_LAST_WORDS_SECONDS)

    def _write(self) -> None:
        while True:
            lines = [self._waiting.get()]
            lines += [self._waiting.get() for _ in range(self._waiting.qsize())]
            self._bytes_taken += sum(map(len, lines))
            self._write_all(b"".join(lines) + self._notice())
            if b"" in lines:
                return
            time.sleep(_GATHER_SECONDS)

    def _write_all(self, lines: bytes) -> None:
        try:
            while lines:
                try:
                    lines = lines[os.write(self._descriptor, lines) :]
                except BlockingIOError:  # another process has made the shared pipe so
                    select.select((), (self._descriptor,), ())
        except OSError:
            _count_dropped(lines.count(b"\n"))

    def _notice(self) -> bytes:
        if not (dropped := self._dropped - self._dropped_and_told):
            return b""
        self._dropped_and_told += dropped
        notice = {"msg": "log lines were dropped", "levelname": "WARNING", "fields": {"lines": dropped}}
        return self.format(logging.makeLogRecord(notice)).encode() + b"\n"


def _count_dropped(lines: int) -> None:
    global dropped_lines
    dropped_lines += lines


def configure(level: str) -> None:
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.logAsyncioTasks = False  # type: ignore[attr-defined]
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("sluicegate").setLevel(level.upper())


@contextlib.contextmanager
def never_blocking() -> Iterator[None]:
    """Meanwhile, a reader that is behind loses lines, and holds up nothing."""
    backlog = _Backlog(sys.__stderr__.fileno() if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY))
    logging.basicConfig(handlers=[backlog], force=True)
    try:
        yield
    finally:
        backlog.finish()
