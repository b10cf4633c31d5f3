"""Response templates: the declarative reply format that transformers and vLLM read."""

from .spec import ResponseTemplateError
from .template import ResponseTemplate

__all__ = ["ResponseTemplate", "ResponseTemplateError"]
