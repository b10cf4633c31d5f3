"""Fetches the media that a request names by URL, from the hosts that the operator lists and no others."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from importlib import import_module

import aiohttp
from yarl import URL

from sluicegate.core.errors import ApiError, refusal
from sluicegate.core.request import Chat
from sluicegate.core.settings import Settings
from sluicegate.core.work import compute

from .media import Link, media_of

MAX_REDIRECTS = 3


async def fetch_media(
    links: Sequence[Link], chat: Chat, settings: Settings, claim: Callable[[int], None]
) -> None:
    """The limits on size and time are for all of a request's links together."""
    for link in links:
        _check_host(link, settings.media_hosts)
    await asyncio.to_thread(import_module, "aiohttp.client")  # slow at first, as it loads certificates
    try:
        async with asyncio.timeout(settings.media_timeout), _session() as session:
            fetcher = _Fetcher(session, settings, claim)
            for link in links:
                label, content = await fetcher.fetch(link)
                kind = chat.media[link.index].kind
                chat.media[link.index] = await compute(
                    len(content), media_of, kind, label, content, link.param
                )
    except TimeoutError:
        raise _failed(link, f"it took longer than media_timeout ({settings.media_timeout:g} s)") from None
    except ValueError:
        raise _failed(link, "the URL is not valid") from None
    except aiohttp.ClientError as error:
        raise _failed(link, f"the connection failed ({type(error).__name__})") from None


def _check_host(link: Link, hosts: Collection[str]) -> None:
    try:
        if not _is_listed(URL(link.url), hosts):
            raise refusal(link.param, "this host is not in the setting media_hosts, so send the data itself")
    except ValueError:
        raise _failed(link, "the URL is not valid") from None


class _Fetcher:
    def __init__(
        self, session: aiohttp.ClientSession, settings: Settings, claim: Callable[[int], None]
    ) -> None:
        self._session, self._hosts, self._claim = session, settings.media_hosts, claim
        self._room = settings.media_max_bytes

    async def fetch(self, link: Link) -> tuple[str, bytes]:
        url = URL(link.url)
        for _ in range(MAX_REDIRECTS + 1):
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return response.content_type, await self._content(response, link)
                if response.status // 100 != 3 or "Location" not in response.headers:
                    raise _failed(link, f"its server answered {response.status}")
                url = url.join(URL(response.headers["Location"]))
            if not _is_listed(url, self._hosts):
                raise _failed(link, "it redirects to a host that is not in the setting media_hosts")
        raise _failed(link, f"it redirects more than {MAX_REDIRECTS} times")

    async def _content(self, response: aiohttp.ClientResponse, link: Link) -> bytes:
        content = bytearray()
        while max(len(content), response.content_length or 0) <= self._room:
            if not (piece := await response.content.readany()):
                self._room -= len(content)
                return bytes(content)
            self._claim(len(piece))
            content += piece
        raise _failed(link, "the request's media is larger than media_max_bytes")


def _session() -> aiohttp.ClientSession:
    """A compressed body could unpack to any size."""
    return aiohttp.ClientSession(
        headers={"Accept-Encoding": "identity"}, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
    )


def _is_listed(url: URL, hosts: Collection[str]) -> bool:
    """A host that is listed without a port has only its scheme's own."""
    names = (url.host_port_subcomponent, f"{url.host_subcomponent}:{url.port}")
    return url.scheme in ("http", "https") and any(name in hosts for name in names)


def _failed(link: Link, why: str) -> ApiError:
    return ApiError(f"{link.param}: cannot be fetched: {why}", code="media_not_fetched", param=link.param)
