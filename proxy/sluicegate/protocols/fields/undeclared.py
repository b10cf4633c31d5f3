"""What becomes of a field that its protocol does not declare."""

import difflib
import functools
from collections.abc import Iterator, Mapping

from sluicegate.backends.kinds import OWN_FIELDS
from sluicegate.core.errors import ApiError, refusal
from sluicegate.core.work import checkpoint
from sluicegate.protocols.reading import Fields

MAX_UNKNOWN_FIELDS = 16

# A reply can do without these.
HINTS = frozenset(
    # OpenAI's
    {"access_programs", "background_options", "client_metadata", "context_management", "max_tool_calls"}
    | {"metadata", "personality", "prediction", "prompt_cache_options", "prompt_cache_retention"}
    | {"safety_identifier", "service_tier", "storage_routing", "store", "stream_options", "user", "verbosity"}
    | {"prompt_cache_key", "session_id"}
    # Anthropic's
    | {"anthropic_beta", "anthropic_version", "betas", "billing_policy", "cache_control", "diagnostics"}
    | {"fallback_credit_token", "fallbacks", "inference_geo", "server_timeout_minutes", "speed"}
    | {"user_profile_id", "workspace_id"}
    # OpenRouter's
    | {"models", "provider", "route", "usage"}
    # llama.cpp's and Ollama's
    | {"id_slot", "keep_alive", "n_discard", "n_keep", "reasoning_control", "return_progress"}
    | {"sse_ping_interval", "t_max_prompt_ms", "timings_per_token"}
    # vLLM's and SGLang's
    | {"guided_decoding_backend", "request_id", "rid", "skip_special_tokens", "stream_interval"}
    | {"spaces_between_special_tokens", "stream_reasoning"}
)

# These would change the result. Each is refused, unless its value asks for nothing.
UNSUPPORTED = frozenset(
    # Those of one protocol, sent in another
    {"add_generation_prompt", "continue_final_message", "function_call", "functions", "include", "input"}
    | {"instructions", "logprobs", "messages", "n", "n_cmpl", "n_probs", "output_config", "output_format"}
    | {"parallel_tool_calls", "system", "text", "top_logprobs"}
    # Services of OpenAI's and Anthropic's
    | {"audio", "background", "compaction", "container", "conversation", "image", "mcp_servers", "modalities"}
    | {"moderation", "previous_response_id", "resumption", "safeguards", "thread", "web_search_options"}
    # They would replace the prompt, or change how it is encoded
    | {"add_special_tokens", "chat_template", "images", "input_ids", "media_io_kwargs", "mm_processor_kwargs"}
    | {"prompt", "prompt_embeds", "raw", "session_params", "suffix", "template", "truncate_prompt_tokens"}
    # They would take from the parser what it needs
    | {"grammar_lazy", "grammar_triggers", "preserved_tokens", "reasoning_format", "response_fields"}
    | {"separate_reasoning"}
    # They ask for more in the reply
    | {"echo", "include_stop_str_in_output", "logprob_token_ids", "no_stop_trim", "post_sampling_probs"}
    | {"prompt_logprobs", "return_hidden_states", "return_prompt_text", "return_token_ids", "return_tokens"}
    | {"return_tokens_as_token_ids"}
    # Ways to sample that no adapter sends on
    | {
        "best_of",
        "custom_logit_processor",
        "custom_params",
        "guided_whitespace_pattern",
        "kv_transfer_params",
    }
    | {
        "length_penalty",
        "logits_processors",
        "lora_path",
        "options",
        "reasoning_budget_message",
        "stop_regex",
    }
    | {"structural_tag", "tfs_z", "top_a", "use_beam_search", "vllm_xargs", "do_sample", "watermarking"}
)
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "length_penalty", "tfs_z"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "parallel_tool_calls", "separate_reasoning"), (True,)),
    "do_sample": (True,),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "web_search_options": (),  # even an empty one turns search on
}
_EMPTY: tuple[object, ...] = (False, "", [], {})  # for the others


def ignored_fields(request: Fields) -> list[str]:
    """The paths of the unknown fields. One that cannot be ignored is refused."""
    ignored: list[str] = []
    for path, siblings in _unknown(request, ""):
        if len(ignored) == MAX_UNKNOWN_FIELDS:
            raise ApiError(
                f"the request has more than {MAX_UNKNOWN_FIELDS} unknown fields", code="invalid_value"
            )
        if meant := _near_miss(path.rpartition(".")[2], siblings):
            raise refusal(path, f"there is no such field; did you mean {meant}?")
        ignored.append(path)
    return ignored


def _unknown(fields: Fields, prefix: str) -> Iterator[tuple[str, Mapping[str, str]]]:
    """Each with the names that are known in its place."""
    for name, value in (fields.model_extra or {}).items():
        checkpoint()
        if value is None or (not prefix and (name in HINTS or name in OWN_FIELDS)):
            continue
        if prefix or name not in UNSUPPORTED:
            yield prefix + name[:64], _known_names(type(fields), not prefix)
        elif value not in _NEUTRAL.get(name, _EMPTY):
            raise refusal(name, "this field is not supported")
    values = vars(fields)
    for name in sorted(values.keys() & fields.model_fields_set):
        if Fields in type(value := values[name]).__mro__:  # `isinstance` is slow with a model
            yield from _unknown(value, f"{prefix}{name}.")


@functools.cache
def _known_names(kind: type[Fields], is_request: bool) -> Mapping[str, str]:
    """By their bare forms."""
    names = {field.alias or name for name, field in kind.model_fields.items()}
    return {
        _bare(one): one
        for one in sorted(names.union(HINTS, UNSUPPORTED, OWN_FIELDS) if is_request else names)
    }


def _near_miss(name: str, known: Mapping[str, str]) -> str | None:
    """A known name but for its case, a slip or the order of its parts. A hint's is not worth a refusal."""
    letters = sorted(bare := _bare(name))
    shuffled = [one for one in known if len(one) == len(bare) and sorted(one) == letters]
    for close in shuffled or difflib.get_close_matches(bare, known, 1, 0.85):
        is_label = bare == f"{close}id"  # as gateways add, such as thread_id
        return None if is_label or known[close] in HINTS else known[close]
    return None


def _bare(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
