"""A model's chat template, compiled once and rendered in a sandbox.

Where transformers can render a template, the output here is the same. Rendering keeps no state and never
changes its inputs, so any thread may do it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateSyntaxError, meta, nodes

from sluicegate.core.work import checkpoint, paced

from .sandbox.environment import Sandbox, strftime_now
from .sandbox.failures import PromptTooLarge, TemplateFailure
from .sandbox.sizes import SizeLimit

__all__ = ["MAX_CHARACTERS", "ChatTemplate", "Message", "PromptTooLarge", "TemplateFailure", "Tool"]

type Message = dict[str, Any]
type Tool = dict[str, Any]

MAX_CHARACTERS = 64 << 20


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], max_characters: int = MAX_CHARACTERS
    ) -> None:
        self.source = source
        self.special_tokens = special_tokens
        self._limit = SizeLimit(max_characters)
        sandbox = Sandbox(self._limit)
        try:
            tree = sandbox.parse(source)
            sandbox.allows_mutation = self._needs_copies = _mutates(tree)
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._render = sandbox.load(tree)
        except TemplateSyntaxError as error:
            raise TemplateFailure(f"line {error.lineno}: {error.message}") from error
        except Exception as error:
            raise TemplateFailure(str(error) or type(error).__name__) from error
        self._reads_functions = "functions" in self.variables and "tools" not in self.variables
        # "No tools" is None in transformers, and many templates test for that. A few loop over it unchecked.
        self._no_tools: list[Tool] | None = None
        if not self._renders_with(tools=None) and self._renders_with(tools=[]):
            self._no_tools = []

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
    ) -> str:
        """`variables` may override the special tokens, but not the other arguments."""
        try:
            context = {
                "documents": None,
                **self.special_tokens,
                **(self._function_variables(tools or []) if self._reads_functions else {}),
                **variables,
                "messages": messages,
                "tools": tools or self._no_tools,
                "add_generation_prompt": add_generation_prompt,
            }
            return self._render(_copy(context) if self._needs_copies else context)
        except TemplateFailure:
            raise
        except Exception as error:  # A template is a program, and can fail in any way that Python can.
            raise TemplateFailure(str(error) or type(error).__name__) from error

    def _renders_with(self, tools: list[Tool] | None) -> bool:
        messages = [{"role": "user", "content": "Hello"}]
        try:
            self._render({**self.special_tokens, "messages": messages, "tools": tools})
        except Exception:
            return False
        return True

    def _function_variables(self, tools: Sequence[Tool]) -> dict[str, str]:
        """What a template from before `tools` reads. A time of day would spoil prefix caching."""
        functions = [tool.get("function", tool) for tool in tools]
        return {"functions": self._limit.tojson(functions, indent=4), "datetime": strftime_now("%b %d %Y")}


_MUTATORS = frozenset(
    {
        "append",
        "clear",
        "extend",
        "insert",
        "pop",
        "popitem",
        "remove",
        "reverse",
        "setdefault",
        "sort",
        "update",
    }
)


def _mutates(tree: nodes.Template) -> bool:
    """Whether the template changes a list or mapping, and so must be given copies to work on."""
    for node in tree.find_all((nodes.Call, nodes.AssignBlock)):
        match node:
            case nodes.Call(node=nodes.Getattr(attr=method)) if method in _MUTATORS:
                return True
            # Jinja does not check that the target of `{% set a.b %}...{% endset %}` is a namespace.
            case nodes.AssignBlock(target=nodes.NSRef() | nodes.Tuple()):
                return True
    return False


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        checkpoint()
        return {key: item if type(item) is str else _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in paced(value)]
    return value
