"""Finds a backend's model, once for all the replicas that serve it."""

import asyncio
import logging

from sluicegate_handlers import FamilyError, family_named, load_families

from ..errors import SetupError
from ..model import Model, template_format
from ..prompt import tokenizer_files
from ..prompt.tokenizer_files import TokenizerFiles
from ..settings import Settings, read_text
from .base import Backend, Identity

log = logging.getLogger(__name__)


class Discovery:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.families = load_families(settings.family_path)
        self._known: dict[str, tuple[Identity, Model]] = {}
        self._lock = asyncio.Lock()
        for own in (settings, *settings.models.values()):  # mistakes show at start, with the backend down too
            if own.family:
                family_named(own.family, self.families)
            if own.chat_template:
                Model("", TokenizerFiles(), own, self.families)
            elif file := own.response_template:
                template_format(tokenizer_files.read_json(file), str(file), [])

    async def __call__(self, backend: Backend, identity: Identity) -> Model:
        async with self._lock:
            known_as, model = self._known.get(identity.model, (None, None))
            if not model or known_as != identity:
                model = await self._build(backend, identity)
                self._known[identity.model] = identity, model
        await backend.prepare(identity, model.markers)
        model.shield.add(backend.control)
        return model

    async def _build(self, backend: Backend, identity: Identity) -> Model:
        settings = self._settings.for_model(identity.model)
        if settings.tokenizer:
            files = await asyncio.to_thread(tokenizer_files.load, settings.tokenizer)
        else:
            files = identity.files or await backend.own_files() or TokenizerFiles()
            source = read_text(settings.chat_template) if settings.chat_template else files.template
            lacks_tokens = not files.special_tokens and any(
                name in (source or "") for name in ("bos_token", "eos_token")
            )
            if not source or lacks_tokens:
                files = await self._from_hub(identity)
        try:
            model = await asyncio.to_thread(Model, identity.model, files, settings, self.families)
        except FamilyError as error:
            raise SetupError(str(error)) from None
        if not model.format.reads_calls:
            log.warning(
                "no known call format fits the chat template, so requests with tools are refused",
                extra={"fields": {"model": model.name}},
            )
        return model

    async def _from_hub(self, identity: Identity) -> TokenizerFiles:
        try:
            return await asyncio.to_thread(tokenizer_files.load, identity.hub_id or identity.model)
        except SetupError as error:
            raise SetupError(
                f"the backend does not give its tokenizer's files; set --tokenizer. {error}"
            ) from None
