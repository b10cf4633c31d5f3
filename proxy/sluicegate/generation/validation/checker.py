"""Checks clients' JSON schemas, and text against them, in child processes.

A `pattern`, nested `anyOf`s or `uniqueItems` can take any length of time, and a regular expression keeps the
interpreter lock while it runs. In a thread, one such schema would stall every stream, with no way to stop it.

There are three workers, so that quick checks never wait for slow ones. One takes only what cannot be slow.
One gives all else a short trial. What outlasts that goes to the third.
"""

import asyncio
import contextlib
import hashlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from weakref import WeakValueDictionary

import orjson

from sluicegate.core.errors import invalid
from sluicegate.core.request import Json
from sluicegate.core.work import OutOfTime
from sluicegate.generation.constraints.contract import Contract

MAX_SECONDS = 5.0
_MAX_REMEMBERED = 10_000
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("worker.py")))
# Without these, each part of a schema looks at each part of a text once at most.
_MAY_BE_SLOW = re.compile(rb'"(?:pattern|\$ref|\$dynamicRef|\$recursiveRef|uniqueItems|unevaluated)')
_SIMPLE_BYTES = 4096


class Checker:
    def __init__(self) -> None:
        self._simple, self._trial, self._slow = _Worker(None), _Worker(60), _Worker(1, niceness=5)
        self._verdicts: dict[bytes, str | None] = {}  # by digest, since clients send the same schemas again
        self._queues: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def refuse_unusable(self, contract: Contract) -> None:
        """Refuses a schema that no reply could be checked against."""
        schemas = {f"tools.{name}.parameters": contract.schemas[name] for name in sorted(contract.strict)}
        if contract.answer and contract.answer.schema is not None:
            schemas = {"response_format": contract.answer.schema} | schemas
        for number, (param, schema) in enumerate(schemas.items(), 1):
            if problem := await self.schema_problem(schema):
                raise invalid(param, f"the schema {problem}")
            if number % 128 == 0:
                await asyncio.sleep(0)  # known schemas never wait

    async def schema_problem(self, schema: Json) -> str | None:
        """Why a schema cannot be used, if it cannot."""
        if (digest := _digest(source := _encoded(schema))) in self._verdicts:
            return self._verdicts[digest]
        async with self._queues.setdefault(digest, asyncio.Lock()):
            if digest not in self._verdicts:
                try:
                    verdict = await self._problem(source, b"null")
                except OutOfTime:
                    return _too_slow()
                if len(self._verdicts) >= _MAX_REMEMBERED:
                    del self._verdicts[next(iter(self._verdicts))]
                self._verdicts[digest] = verdict
            return self._verdicts[digest]

    async def text_problem(self, schema: Json, text: str) -> str | None:
        """Why a text is not JSON that fits a schema, if it is not."""
        try:
            return await self._problem(_encoded(schema), _encoded(text))
        except OutOfTime:
            return _too_slow()

    def close(self) -> None:
        for worker in (self._simple, self._trial, self._slow):
            worker.close()

    async def _problem(self, schema: bytes, text: bytes) -> str | None:
        is_simple = max(len(schema), len(text)) <= _SIMPLE_BYTES and not _MAY_BE_SLOW.search(schema)
        trial_seconds = min(0.02 + (len(schema) + len(text)) * 2e-5, 0.25)
        with contextlib.suppress(OutOfTime):
            return await (self._simple if is_simple else self._trial).ask(trial_seconds, schema, text)
        # However often a slow schema is sent, it has one place in the queue.
        async with self._queues.setdefault(("slow", _digest(schema)), asyncio.Lock()):
            return await self._slow.ask(MAX_SECONDS, schema, text)


class _Worker:
    """A child process, begun on demand. It is ended after `idle_seconds` without work, to free its memory."""

    def __init__(self, idle_seconds: float | None, niceness: int = 0) -> None:
        self._idle_seconds, self._command = idle_seconds, (*_COMMAND, str(niceness))
        self._thread = ThreadPoolExecutor(1, "schemas")  # which waits for its answers
        self._turn = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._retirement: asyncio.TimerHandle | None = None

    async def ask(self, seconds: float, schema: bytes, text: bytes) -> str | None:
        loop = asyncio.get_running_loop()
        async with self._turn:
            process = self._ready_process()
            try:
                answer = await loop.run_in_executor(self._thread, _exchange, process, seconds, schema, text)
            except asyncio.CancelledError:
                if seconds >= MAX_SECONDS:  # a trial is over sooner than a new process could start
                    self._dismiss()
                raise
            finally:
                if self._idle_seconds:
                    self._retirement = loop.call_later(self._idle_seconds, self._dismiss)
        if not answer:
            self._dismiss()
        problem: str | bool | None = json.loads(answer or "false")
        if isinstance(problem, bool):
            raise OutOfTime
        return problem

    def close(self) -> None:
        self._dismiss()
        self._thread.shutdown()

    def _ready_process(self) -> subprocess.Popen[bytes]:
        if self._retirement:
            self._retirement.cancel()
        if self._process and self._process.poll() is not None:
            self._dismiss()
        # In its own group, Ctrl-C does not end it while replies are finishing. It ends with its input.
        self._process = self._process or subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        return self._process

    def _dismiss(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            self._thread.submit(_bury, process)


def _exchange(process: subprocess.Popen[bytes], seconds: float, schema: bytes, text: bytes) -> bytes:
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError):  # a dead worker shows as no answer
        process.stdin.write(b"[%f,%b,%b]\n" % (seconds, schema, text))
        process.stdin.flush()
    return process.stdout.readline()


def _bury(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        pass


def _encoded(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # for a number of more than 64 bits
        return json.dumps(value).encode()


def _digest(source: bytes) -> bytes:
    return hashlib.sha256(source).digest()


def _too_slow() -> str:
    return f"could not be checked within {MAX_SECONDS:g} s"
