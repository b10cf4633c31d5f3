"""The child process that checks JSON schemas and validates against them. `checker.py` runs it.

It reads a line of JSON, `[seconds, schema, text]`, and answers with a line: the problem, or null.
With a null text, the schema itself is checked. The answer is false if it needs more seconds of CPU.
Its one argument is its niceness, by which slow checks leave the CPU to the streams.
"""

import contextlib
import faulthandler
import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NoReturn

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

_MAX_BYTES = 64 << 20  # `regex` unrolls counted repeats, so a short pattern can take gigabytes

# Schemas are written with JavaScript's patterns in mind, many of which only `regex` takes.
_FORMATS = FormatChecker(())
_FORMATS.checks("regex", regex.error)(
    lambda source: not isinstance(source, str) or bool(regex.compile(source))
)


def _pattern(_: Validator, pattern: str, value: object, __: object) -> Iterator[ValidationError]:
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Validator, step: float, value: Any, _: object) -> Iterator[ValidationError]:
    """As decimals, since in floating point 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _dialect(schema: dict[str, Any]) -> Any:
    is_named = isinstance(schema.get("$schema"), str)
    return validators.validator_for(schema, Draft202012Validator) if is_named else Draft202012Validator


def _values_of(keyword: str, node: object) -> Iterator[Any]:
    """Wherever they stand, since a backend may not know a schema's data from its keywords."""
    if isinstance(node, dict):
        yield from [node[keyword]] if keyword in node else ()
        node = list(node.values())
    for item in node if isinstance(node, list) else ():
        yield from _values_of(keyword, item)


def _schema_problem(schema: dict[str, Any]) -> str | None:
    try:
        _dialect(schema).check_schema(schema, format_checker=_FORMATS)
    except SchemaError as error:
        return f"is not a valid JSON schema at {error.json_path[:200]}: {error.message[:200]}"
    for patterns in _values_of("patternProperties", schema):
        for pattern in patterns if isinstance(patterns, dict) else ():
            try:
                re.compile(pattern)  # jsonschema itself matches these
            except re.error as error:
                return f"has the key {pattern[:200]!r} in patternProperties, which cannot be read: {error}"
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    references = (*_values_of("$ref", schema), *_values_of("$dynamicRef", schema))
    for reference in (one for one in references if isinstance(one, str)):
        if not reference.startswith("#"):
            return f"has the $ref {reference[:200]!r}, which points outside it, and nothing is fetched"
        try:
            resolver.lookup(reference)
        except Unresolvable:
            return f"has the $ref {reference[:200]!r}, which leads nowhere"
    return None


def _text_problem(schema: dict[str, Any], text: str) -> str | None:
    try:
        value = json.loads(text, parse_constant=int)  # NaN is no JSON, and int() refuses it
    except ValueError:
        return "is not valid JSON"
    keywords = {"pattern": _pattern, "multipleOf": _multiple_of}
    dialect = validators.extend(_dialect(schema), keywords)  # type: ignore[no-untyped-call]
    schema.pop("$schema", None)  # or a $ref to the root would bring the stock dialect back
    error = next(dialect(schema, registry=Registry()).iter_errors(value), None)
    return f"does not fit its schema at {error.json_path[:200]}: {error.message[:200]}" if error else None


class _OutOfTime(BaseException):
    pass


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def _set_alarm(seconds: float) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, _interrupt)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _problem(seconds: float, schema: dict[str, Any], text: str | None) -> str | None:
    _set_alarm(seconds)
    try:
        return _schema_problem(schema) if text is None else _text_problem(schema, text)
    except RecursionError:
        return "cannot be checked, as it is nested too deeply or a $ref leads to itself"
    except Exception as error:  # such as a $ref to something that is no schema
        return f"cannot be checked ({type(error).__name__})"
    finally:
        _set_alarm(0)


def main() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource  # not on Windows

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
        os.nice(int(sys.argv[1]))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    _schema_problem({"type": "object"})  # so that no client's time goes on loading the dialect
    for line in sys.stdin.buffer:
        began = time.process_time()
        seconds, schema, text = json.loads(line)
        # This watchdog needs no interpreter lock, so it also ends what is deaf to the alarm.
        faulthandler.dump_traceback_later(1 + 3 * seconds, exit=True, file=nowhere)
        try:
            answer = json.dumps(_problem(seconds, schema, text))
        except _OutOfTime:
            answer = "false"
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)
        if time.process_time() - began > 0.005:
            regex.purge()  # a large pattern in its cache would use up a later check's memory


if __name__ == "__main__":
    main()
