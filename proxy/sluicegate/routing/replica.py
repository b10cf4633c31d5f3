"""One model at one address: what it is, whether it can serve, and how busy it is."""

import contextlib
import copy
import logging
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from sluicegate.backends.base import Backend, Identity
from sluicegate.core.errors import ApiError, BackendError, NoAnswer, Overloaded, SetupError
from sluicegate.model.model import Model

from .commons import Errand
from .discovery import Discovery

if TYPE_CHECKING:
    from .address import Address

log = logging.getLogger(__name__)

NO_MODEL = "backend_no_model"


class Replica:
    backend: Backend  # these three are set once it is discovered
    model: Model
    as_found: Replica  # a copy, which keeps its model and adapter through a reload or a new discovery

    def __init__(self, address: Address, wanted_model: str | None) -> None:
        self.address, self.endpoint, self.wanted_model = address, address.endpoint, wanted_model
        self.model_name = wanted_model or ""
        self.base: str | None = None  # the model whose adapter it is
        self.is_discovered = False
        self.load = 0  # the leases on it
        self.refusal = ""  # why its discovery failed
        self._ejection = ""
        self._commons = address.commons
        self._found_by: Discovery | None = None  # None if what was found is in doubt
        self._is_screened = False
        self._identified_at = 0.0
        self.refresh = Errand(self._commons, self._refresh)

    @property
    def ready(self) -> bool:
        """A model that waits for its first use is ready too."""
        return not self.problem and bool(self.model_name)

    @property
    def problem(self) -> str:
        return self.address.problem or self.refusal or self._ejection

    @property
    def kind(self) -> str:
        return self.address.kind

    @property
    def labels(self) -> tuple[str, str]:
        return self.model_name, self.endpoint.name

    @property
    def is_current(self) -> bool:
        """Nothing has put its discovery in doubt, and no reload has changed its model's settings."""
        discovery = self._commons.discovery
        if self._found_by and self._found_by is not discovery:
            self._found_by = discovery if discovery.knows(self.model) else None
        return self._found_by is not None

    @property
    def _is_checked_model(self) -> bool:
        """Its address's checks identify it."""
        return self is self.address.replicas[0] and not self.address.loads_on_demand

    def is_still(self, identity: Identity) -> bool:
        """Some servers tell a context only while the model is loaded, and a discovery would load it again."""
        known = self.backend.identity
        return replace(identity, context=identity.context or known.context) == known

    def doubt(self) -> None:
        self._found_by, self._is_screened = None, False

    def readmit(self) -> None:
        """Its address has passed a check. A model that was refused is tried again at its next use."""
        self._ejection = ""
        if not self._is_checked_model:
            self.refusal = ""

    async def confirm(self, name: str) -> None:
        """Before a request is sent: make sure that this model is there, and as it was discovered."""
        await self.address.confirm()
        if self in self.address.replicas:
            is_vouched_for = self._is_checked_model or self.base or self._is_fresh()
            if not (self.is_current and is_vouched_for) and (error := await self.refresh()):
                raise Overloaded() if isinstance(error, Overloaded) else unavailable(error)
        if self.model_name != name or self not in self.address.replicas:
            raise BackendError("the backend no longer serves the model", NO_MODEL)

    def _is_fresh(self) -> bool:
        """It was identified lately, and since then no restart, nor another model, can have unloaded it."""
        is_recent = monotonic() - self._identified_at < self._commons.settings.health_interval
        contact = self.endpoint.contact
        return is_recent and contact is not None and self.address.last_identified == (self, contact)

    async def discover_if_adapter(self) -> None:
        """An adapter needs nothing more to be loaded, so it need not wait for its first use."""
        if not self.is_current and (self.base or not self._is_screened):
            self._is_screened = True
            with contextlib.suppress(Exception):  # its first use will tell of it
                if self._base_of(await self.address.adapter(self.wanted_model).identify()):
                    await self.refresh()

    async def rehearse(self, discovery: Discovery) -> None:
        """Raises SetupError if this replica could not be served under other settings."""
        if self.ready and self.is_discovered and not discovery.knows(self.model):
            with contextlib.suppress(ApiError):  # no fault of the settings
                await discovery.model_of(self.backend, self.backend.identity, self.base)
                if self.address.answers_within(1) and not self.address.loads_on_demand:
                    await self._discover(discovery)

    async def _refresh(self) -> Exception | None:
        self.address.last_identified = None
        try:
            if not (self.is_current and self.is_still(await self.backend.identify())):
                self._found_by, discovery = None, self._commons.discovery
                self.backend, self.model, self.base = await self._discover(discovery)
                self._adopt(discovery)
        except Exception as error:  # whatever one model does, the others must go on
            is_passing = isinstance(error, BackendError) and not self._is_checked_model
            if not (is_passing or isinstance(error, Overloaded)):
                problem = problem_of(error, self.refusal)
                if problem != self.refusal:
                    self._warn(problem)
                self.refusal = problem
            return error
        self.address.last_identified, self._identified_at = (self, self.endpoint.contact), monotonic()
        return None

    async def _discover(self, discovery: Discovery) -> tuple[Backend, Model, str | None]:
        backend = self.address.adapter(self.wanted_model)
        identity = await backend.identify()
        base = self._base_of(identity)
        model = await discovery.model_of(backend, identity, base)
        await backend.prepare(identity, model.markers)
        return backend, model, base

    def _base_of(self, identity: Identity) -> str | None:
        first = self.address.replicas[0]
        if first is self or not first.is_discovered or self.address.loads_on_demand or not identity.hub_id:
            return None
        return first.model_name if identity.hub_id == first.backend.identity.hub_id else None

    def _adopt(self, discovery: Discovery) -> None:
        self.model_name, self.refusal = self.wanted_model or self.model.name, ""
        self.is_discovered, self._found_by, self.as_found = True, discovery, self
        self.as_found = copy.copy(self)  # which so leads to no earlier copy
        self._commons.changed()
        facts = {"backend": self.endpoint.name, "kind": self.kind, "model": self.model_name}
        log.info("backend ready", extra={"fields": facts | {"family": self.model.format.name}})

    def failed(self, error: BackendError) -> None:
        """The request itself may be to blame, so its failure never ejects a model's last replica."""
        self._commons.metrics.failed(self, error.code or "")
        self.address.check.start()
        self.address.check_soon()
        if error.code == "backend_error":  # it did answer, and one client's errors must not move the others
            self.address.silence.missed(self)
        elif error.status != 429 and self.has_peer:
            if isinstance(error, NoAnswer):
                self.address.silence.suspect(self)
            if self.ready:
                self._ejection = f"a request failed: {error.code}"
                self._warn(self._ejection)

    @property
    def has_peer(self) -> bool:
        return self._commons.ready_count(self.model_name) > self.ready

    def _warn(self, problem: str) -> None:
        facts = {"backend": self.endpoint.name, "model": self.model_name, "problem": problem}
        log.warning("backend not ready", extra={"fields": facts})


def problem_of(error: Exception, earlier: str) -> str:
    """An error that nothing expects may be our own, so its traceback is logged, once."""
    if isinstance(error, ApiError | SetupError):
        return str(error)
    problem = f"its answers are not those of its kind of backend, or the proxy is at fault ({error!r})"
    if problem != earlier:
        log.error("discovery failed unexpectedly", exc_info=error)
    return problem


def unavailable(error: Exception) -> BackendError:
    """A failed check or discovery, as an error of its own for each request that waited on it."""
    if isinstance(error, BackendError):
        return BackendError(error.message, error.code or "", error.status)
    reason = error if isinstance(error, ApiError | SetupError) else "the proxy's log has the cause"
    return refused(str(reason))


def refused(reason: str) -> BackendError:
    return BackendError(f"the model cannot be served: {reason}", "no_backend", 503)
