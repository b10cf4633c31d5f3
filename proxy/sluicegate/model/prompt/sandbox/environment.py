"""Jinja's sandbox, with the dialect of chat templates, a size limit and checkpoints.

Jinja's checks on each access take nearly half of a render's time, so those whose answer is known beforehand
are answered here. A property test holds these answers to the stock sandbox's.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from datetime import datetime
from types import BuiltinMethodType, MethodType
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context, pass_eval_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment
from jinja2.utils import Namespace
from markupsafe import Markup

from sluicegate.core.work import after_checkpoint, checkpoint

from .failures import TemplateFailure
from .filters import bounded_filters
from .instrument import Hook, Instrumenter
from .sizes import METHOD_SIZES, OPERATORS, SizeLimit, brace_size

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset(name for name in dir(str) if not name.startswith(("_", "format"))),
    LoopContext: frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"}),
}
_METHODS_THAT_ADD_NO_TEXT = _HARMLESS_ATTRIBUTES[dict].union(
    ("startswith", "endswith", "strip", "lstrip", "rstrip", "split")
)
_WRITTEN = "characters written"  # a variable that no template can spell


@dataclass(slots=True)
class _Written:
    """The output of one render so far, with that of the macros and blocks that are still open."""

    size: int = 0


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(OPERATORS)
    allows_mutation = False

    def __init__(self, limit: SizeLimit) -> None:
        # The optimizer folds constants, which costs much at start and gains nothing measurable.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_GenerationTag, loopcontrols]
        )
        self._limit = limit
        self.filters |= bounded_filters(self.filters, limit) | {
            Hook.CHECKPOINT: after_checkpoint,
            Hook.CALL: self._call,
            Hook.CONCATENATE: self._concatenate,
            Hook.WRITE: self._write,
            Hook.OPEN_CAPTURE: _open_capture,
            Hook.CLOSE_CAPTURE: _close_capture,
        }
        del self.globals["lipsum"]  # random filler, of any length
        self.globals.update(
            dict=_DictMaker(), namespace=_Namespace, raise_exception=_raise, strftime_now=strftime_now
        )

    def load(self, tree: nodes.Template) -> Callable[[Mapping[str, Any]], str]:
        """Compiles the tree, changing it, into a function from variables to text."""
        template: Template = self.from_string(Instrumenter().visit(tree).set_environment(self))
        return lambda variables: template.render({**variables, _WRITTEN: _Written()})

    def make_globals(self, d: MutableMapping[str, Any] | None) -> dict[str, Any]:
        """Jinja's own is a chain of mappings, which is slow to copy for each render."""
        return {**self.globals, **(d or {})}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if self.allows_mutation:
            return SandboxedEnvironment.is_safe_attribute(self, obj, attr, value)
        return super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(None, obj, attribute)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) is str:
            if type(obj) is dict:
                return obj[argument] if argument in obj else self.getattr(obj, argument)
            if type(obj) is _Namespace:
                return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if type(left) is str is type(right) and operator == "+":
            return left + right if len(left) + len(right) <= self._limit.characters else self._limit.refuse()
        if type(left) is int is type(right) and operator == "+":
            return left + right
        return self._limit.operate(operator, left, right)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if not (format := super().wrap_str_format(value)):
            return None

        @functools.wraps(format)
        def bounded(*args: Any, **kwargs: Any) -> str:
            self._limit.allow(brace_size(self._limit, value.__self__, (*args, *kwargs.values())))
            return format(*args, **kwargs)

        return bounded

    @pass_context
    def _call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if function is _Namespace or (
            kind is BuiltinMethodType and function.__name__ in _METHODS_THAT_ADD_NO_TEXT
        ):
            return function(*args, **kwargs)
        checkpoint()
        if kind is BuiltinMethodType or kind is MethodType:
            args = self._allow_method(function.__self__, function.__name__, args, kwargs)
        elif function is _raise:
            self._limit.measure((args, kwargs))
        written = context.parent[_WRITTEN]
        before = written.size
        if kind is Macro:
            result = function(context.eval_ctx, *args, **kwargs)
        else:
            result = self._limit.checked(self.call(context, function, *args, **kwargs))
        written.size = before  # What a macro wrote is a value now, and counts again if it is written.
        return result

    def _allow_method(
        self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Sizes the result. Returns the arguments, with generators as lists, since sizing uses them up."""
        if name in ("join", "extend"):
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
        if isinstance(owner, str | bytes | int) and name in METHOD_SIZES:
            self._limit.allow(METHOD_SIZES[name](self._limit, owner, *args, **kwargs))
        elif isinstance(owner, list) and name in ("append", "insert", "extend"):
            self._limit.allow_joining(owner, args[0] if name == "extend" else args)
        return args

    @pass_eval_context
    def _concatenate(self, evaluation: nodes.EvalContext, *values: Any) -> str:
        size = 0
        for value in values:
            size += len(value) if type(value) is str else self._limit.measure(value)
        self._limit.allow(size)
        if evaluation.autoescape and any(isinstance(value, Markup) for value in values):
            return Markup().join(values)
        return "".join(map(str, values))

    @pass_context
    def _write(self, context: Context, value: Any, beside: int) -> Any:
        if not isinstance(value, str):
            self._limit.measure(value)
            value = str(value)
        written = context.parent[_WRITTEN]
        written.size += len(value) + beside
        return value if written.size <= self._limit.characters else self._limit.refuse()


@pass_context
def _open_capture(context: Context, _: None) -> Any:
    return context.parent[_WRITTEN].size


@pass_context
def _close_capture(context: Context, captured: Any, size_before: int) -> Any:
    context.parent[_WRITTEN].size = size_before
    return captured


class _Namespace(Namespace):
    """Keeps its values as plain attributes, which are quick to read.

    As in transformers, no name may begin with an underscore: Python's own protocols would find it.
    """

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name[:1] == "_":
            raise SecurityError(f"a namespace cannot hold {name!r}, which begins with an underscore")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _DictMaker:
    """Stands in for `dict`, whose unbound methods (`dict.clear(message)`) the sandbox would let through."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training masks. In a prompt it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise(message: str) -> NoReturn:
    raise TemplateFailure(message)


def strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
