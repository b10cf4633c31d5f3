"""Tells a model's real control tokens from text that only spells them.

Every character of a client's text that could begin a control token is followed by `ESCAPE`, whatever comes
after it. A template may then cut, join or trim that text as it likes: in what it writes, a control token
with an escape inside was typed, and one without is the template's own.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from sluicegate.core.errors import ApiError, too_large
from sluicegate.core.segments import Segment, Verbatim
from sluicegate.core.work import after_checkpoint, checkpoint, compute

# Digits pass through every filter. With its only zero in front, it cannot overlap itself.
ESCAPE = "0" + "".join(secrets.choice("123456789") for _ in range(13))
MAX_DEPTH = 64
MAX_ESCAPES = 2_000_000
MAX_REMEMBERED = 20_000
_STEP = 1 << 18  # characters at a time, since no other thread runs during one call
_SHORT = 32  # as keys and roles are, which repeat
_LONGEST_LOOK_ALIKE = 164

# What control tokens look like: a first character, and a regex for the rest.
_SHAPES = {
    "<": r"(?:[|｜][^\n<>]{1,160}|[^\s<>]{1,160})>",
    "[": r"/?[a-z]?[A-Z][A-Z_0-9]{1,40}\]|\w~\[",
    "｜": r"\w{1,40}｜",
    "◁": r"/?\w{1,40}▷",
}
_LOOK_ALIKE = re.compile("|".join(f"{re.escape(first)}(?:{rest})" for first, rest in _SHAPES.items()))

type LookUp = Callable[[Collection[str]], Awaitable[set[str]]]
"""Tells which of some look-alikes are control tokens."""


def look_alikes_in(text: str) -> set[str]:
    return set(_LOOK_ALIKE.findall(text))


def unescaped(text: str) -> str:
    if len(text) <= _STEP:
        return text.replace(ESCAPE, "")
    return "".join(map("".join, _between_escapes(text)))


def _between_escapes(text: str) -> Iterator[list[str]]:
    """Some at a time, since there can be millions, and no search runs for long."""
    start = 0
    while len(text) - start > _STEP:
        end = _next_escape(text, start + _STEP)
        searched = min(end, start + _STEP + len(ESCAPE))  # no escape lies between this and the end
        *pieces, last = text[start:searched].split(ESCAPE)
        yield [*pieces, text[searched - len(last) : end]]
        start = end + len(ESCAPE)
    if start <= len(text):
        yield text[start:].split(ESCAPE)


def _next_escape(text: str, start: int) -> int:
    for at in range(start, len(text), _STEP):
        checkpoint()
        if (found := text.find(ESCAPE, at, at + _STEP + len(ESCAPE))) >= 0:
            return found
    return len(text)


class ControlTokens:
    """One backend's. `ids` has the known ones, and `look_up` is given if there may be others.

    `end_ids` is empty unless frames carry ids. `template` is the chat template's source.
    """

    def __init__(
        self,
        ids: Mapping[str, int | None] = frozendict(),
        end_ids: frozenset[int] = frozenset(),
        template: str = "",
        look_up: LookUp | None = None,
    ) -> None:
        self.known = frozenset(token for token in ids if len(token.strip()) > 1)
        self.spellings = {number: token for token, number in ids.items() if number is not None}
        self.ids, self.end_ids = frozenset(self.spellings), end_ids
        self._look_up = look_up
        self._reach = max([_LONGEST_LOOK_ALIKE, *map(len, self.known)])
        self._looked_up: dict[str, bool] = {}
        # An escape after every space or letter would break what templates compare, such as roles.
        self._wordlike = [token for token in self.known if token[0].isalnum() or token[0].isspace()]
        firsts = {token[0] for token in self.known.difference(self._wordlike)}
        self._firsts = sorted(firsts.union(_SHAPES if look_up else ()))
        self._finders = {
            first: self._finder(first) for first in {*self._firsts, *(one[0] for one in self._wordlike)}
        }
        # A template may look for these in messages, and they are ordinary text.
        self._named = frozenset(look_alikes_in(template) - self.known)
        self._sparing = functools.lru_cache(32)(self._compile_sparing)

    def _finder(self, first: str) -> re.Pattern[str]:
        """Matches a first character that was typed, and captures the rest of what may be a token."""
        shape = re.compile(_SHAPES.get(first, "(?!)"))
        rests = (self._escape(token)[1 + len(ESCAPE) :] for token in self.known if token[0] == first)
        odd = [re.escape(rest) for rest in rests if not shape.fullmatch(rest)]
        return re.compile(f"{re.escape(first)}(?=([/|]?{ESCAPE}(?:{'|'.join([*odd, shape.pattern])})))")

    def _escape(self, text: str) -> str:
        for token in self._wordlike:
            text = text.replace(token, token[0] + ESCAPE + token[1:])
        for first in self._firsts:
            if first in text:
                text = text.replace(first, first + ESCAPE)
        return text

    def _escapes_for(self, text: str) -> int:
        steps = (after_checkpoint(text[start : start + _STEP]) for start in range(0, len(text), _STEP))
        return sum(step.count(first) for step in steps for first in self._firsts if first in step)

    def _compile_sparing(self, tags: frozenset[str]) -> list[tuple[str, re.Pattern[str]]]:
        """One pattern for each first character, since a common beginning makes a search quick."""
        groups = itertools.groupby(
            sorted(filter(None, tags | self._named), reverse=True), key=lambda tag: tag[0]
        )
        return [
            (first, re.compile("|".join(re.escape(self._escape(tag)) for tag in some)))
            for first, some in groups
        ]

    def escaped(self, value: Any, sparing: frozenset[str] = frozenset()) -> Any:
        """A JSON value in which no control token counts, but for those that are spared.

        It shares each part that needs no escape with the original.
        """
        spared, left = self._sparing(sparing), MAX_ESCAPES
        containers = itertools.count(1)
        plain = set[str]()  # short texts that need no escape

        def escape(text: str) -> str:
            nonlocal left
            if len(text) > left and self._escapes_for(text) > left:
                problem = f"the request has more than {MAX_ESCAPES} brackets that could begin a token"
                raise too_large(problem)
            if (escaped := self._escape(text)) is text:
                if len(text) < _SHORT:
                    plain.add(text)
                return text
            left -= (len(escaped) - len(text)) // len(ESCAPE)
            for first, tags in spared:
                if first in text:
                    escaped = tags.sub(lambda tag: unescaped(tag[0]), escaped)
            return escaped

        def copy(item: Any, depth: int) -> Any:
            if not isinstance(item, (dict, list)):
                return escape(item) if isinstance(item, str) else item
            if depth == MAX_DEPTH:
                raise ApiError(f"the request is nested more than {MAX_DEPTH} levels deep", code="too_deep")
            depth += 1
            if not next(containers) % 32:
                checkpoint()
            if isinstance(item, list):
                members = [copy(member, depth) for member in item]
                return item if members == item else members
            copied = {}
            for key, member in item.items():
                if type(member) is not str:
                    member = copy(member, depth)
                elif len(member) >= _SHORT or member not in plain:
                    member = escape(member)
                copied[key if key in plain else escape(key)] = member
            return item if copied == item else copied

        return copy(value, 0)

    def whole_in(self, text: str) -> list[str]:
        return [token for token in self.known if token in text] if self._escape(text) is not text else []

    async def segments(self, text: str) -> list[Segment]:
        """Escaped text, with the first character of each typed control token set apart."""
        if len(text) <= _STEP and ESCAPE not in text:
            return [text]
        plain, look_alikes = await compute(len(text), self._scan, text)
        typed = await self._control_among(look_alikes)
        return await compute(len(text), self._cut, text, typed) if typed else [plain]

    def _scan(self, text: str) -> tuple[str, set[str]]:
        """The text without its escapes, and the typed look-alikes, which can only be near one."""
        plain, some, reach, found = [], list[str](), self._reach, set[str]()
        for pieces in _between_escapes(text):
            plain.append("".join(pieces))
            some = some[-reach:] + pieces
            near = ESCAPE.join([one if len(one) <= reach else f"{one[:reach]}\n{one[-2:]}" for one in some])
            for first, finder in self._finders.items():
                if first in near:
                    found.update(first + rest.replace(ESCAPE, "") for rest in set(finder.findall(near)))
        return "".join(plain), found

    async def _control_among(self, look_alikes: set[str]) -> set[str]:
        control = {one for one in look_alikes if one in self.known or self._looked_up.get(one)}
        if self._look_up and (unknown := look_alikes - control - self._looked_up.keys()):
            control |= await self._look_up(unknown)
            self._remember(unknown, control)
        return control

    def _remember(self, asked: Iterable[str], control: set[str]) -> None:
        for one in asked:
            if len(self._looked_up) == MAX_REMEMBERED:
                self._looked_up.clear()
            self._looked_up[one] = one in control

    def _cut(self, text: str, typed: set[str]) -> list[Segment]:
        starts = sorted(
            match.start()
            for first in {token[0] for token in typed}
            for match in self._finders[first].finditer(text)
            if first + unescaped(after_checkpoint(match[1])) in typed
        )
        segments: list[Segment] = []
        position = 0
        for start in starts:
            checkpoint()
            segments += [unescaped(text[position:start]), Verbatim(text[start])]
            position = start + 1
        return [*segments, unescaped(text[position:])]
