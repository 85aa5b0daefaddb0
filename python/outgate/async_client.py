"""The API's client for asyncio and Trio."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, BinaryIO, Self, Unpack

import anyio
import httpx
from httpx_sse import EventSource

from . import _http
from ._http import body, checked, path, query
from .errors import UnreachableError
from .types import Answer, Event, Grouping, Json, Labels, NewSandbox, Opened, Receipt, Selection, Status, SummaryRow, SwitchOptions


class AsyncClient:
    """The same as `Client`, with methods that are awaited."""

    def __init__(
        self, address: str | os.PathLike[str] | None = None, *, token: str | None = None, ca_file: str | os.PathLike[str] | None = None
    ) -> None:
        self._address = to = _http.Address(address, token, ca_file)
        transport = httpx.AsyncHTTPTransport(uds=to.socket, verify=to.verify)
        self._http = httpx.AsyncClient(base_url=to.url, headers=to.headers, transport=transport, timeout=_http.TIMEOUT)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.disconnect()

    async def disconnect(self) -> None:
        """Closes the connections. The sandboxes stay open."""
        await self._http.aclose()

    async def open(self, **settings: Unpack[NewSandbox]) -> Opened:
        """Opens a sandbox. Every broker serves it once this returns."""
        opened: Opened = await self._post("/v1/sandboxes", body(settings))
        return opened

    @asynccontextmanager
    async def sandbox(self, **settings: Unpack[NewSandbox]) -> AsyncIterator[Opened]:
        """Opens a sandbox, and closes it when the block ends. `receipt` then has its receipt."""
        opened = await self.open(**settings)
        try:
            yield opened
        finally:
            with anyio.CancelScope(shield=True):
                await self.close(opened["id"])

    async def switch(self, id: str, profile: str, **options: Unpack[SwitchOptions]) -> None:
        """Gives it another profile and other rules of its own, and cuts what they don't allow."""
        await self._send("POST", path("sandboxes", id, "switch"), json=body(options, profile=profile))

    async def mark(self, id: str, step: str) -> None:
        """Names the step that its later events carry."""
        await self._send("POST", path("sandboxes", id, "mark"), json={"step": step})

    async def close(self, id: str, note: str | None = None) -> Receipt:
        """Ends it for good. One that has closed gives the same receipt again."""
        response = await self._send("POST", path("sandboxes", id, "close"), json=body({}, note=note))
        return Receipt(response.content)

    async def receipt(self, id: str) -> Receipt:
        response = await self._send("GET", path("sandboxes", id, "receipt"))
        return Receipt(response.content)

    async def show(self, id: str) -> Json:
        return dict(await self._get(path("sandboxes", id)))

    async def sandboxes(self, labels: Labels | None = None, status: Status | None = None) -> list[Json]:
        """Those that have all these labels, oldest first."""
        return list(await self._get("/v1/sandboxes", query(labels, status=status)))

    async def processes(self, id: str) -> list[Json]:
        """The processes of an open sandbox of `run` or `attach`."""
        return list(await self._get(path("sandboxes", id, "processes")))

    async def why(self, id: str) -> Json:
        """Its refusals, each with its rule and its fix."""
        return dict(await self._get(path("sandboxes", id, "why")))

    async def verify(self, id: str) -> Json:
        """Checks its evidence against the signatures. `ok` is false if that is torn or altered."""
        return dict(await self._get(path("sandboxes", id, "verify")))

    async def export(self, id: str, file: BinaryIO) -> None:
        """Writes its bundle, with its recording if it has one."""
        async with self._stream(path("sandboxes", id, "export")) as response:
            async for piece in response.aiter_bytes():
                file.write(piece)

    async def summary(self, labels: Labels | None = None, by: Grouping = "host") -> list[SummaryRow]:
        """The attempts of the sandboxes that have these labels, the most refused first."""
        return list(await self._get("/v1/summary", query(labels, by=by)))

    async def events(self, labels: Labels | None = None, *, after: str | None = None, follow: bool = False) -> AsyncIterator[Event]:
        """Their events, each once. A connection that breaks is made again, for up to a minute."""
        cursor = _http.EventCursor(labels, after, follow)
        while True:
            try:
                async with self._stream("/v1/events", cursor.query()) as response:
                    cursor.connected()
                    async for sent in EventSource(response).aiter_sse():
                        for event in cursor.take(sent):
                            yield event
                if not follow:
                    return
            except UnreachableError:
                if not cursor.may_reconnect():
                    raise
            await anyio.sleep(_http.RECONNECT_PAUSE)

    async def stop(self, **which: Unpack[Selection]) -> list[Json]:
        """Cuts sandboxes off, until they are resumed."""
        return list(await self._post("/v1/stop", body(which)))

    async def resume(self, **which: Unpack[Selection]) -> list[Json]:
        return list(await self._post("/v1/resume", body(which)))

    async def approvals(self, sandbox: str | None = None, *, all: bool = False) -> list[Json]:
        """The open questions and the answers that still hold. With `all`, also those that have run out."""
        return list(await self._get("/v1/approvals", query(sandbox=sandbox, all=all)))

    async def approve(self, id: str, **terms: Unpack[Answer]) -> Json:
        return dict(await self._post(path("approvals", id, "approve"), body(terms)))

    async def deny(self, id: str, note: str | None = None) -> Json:
        return dict(await self._post(path("approvals", id, "deny"), body({}, note=note)))

    async def revoke(self, id: str, note: str | None = None) -> Json:
        return dict(await self._post(path("approvals", id, "revoke"), body({}, note=note)))

    async def break_glass(self, id: str, *, reason: str, ttl: str, host: str | None = None) -> Json:
        """Lets a sandbox reach hosts that no rule allows, briefly and on the record."""
        return dict(await self._post(path("sandboxes", id, "break-glass"), body({}, reason=reason, ttl=ttl, host=host)))

    async def reload(self) -> Json:
        """Has Outgate read its policy file again."""
        return dict(await self._post("/v1/policy/reload", {}))

    async def authority(self) -> str:
        """The CA that sandboxes must trust, in PEM."""
        response = await self._send("GET", "/v1/authority")
        return response.text

    async def _send(self, method: str, url: str, *, json: Json | None = None, params: _http.Query | None = None) -> httpx.Response:
        with self._address.errors():
            return checked(await self._http.request(method, url, json=json, params=params))

    async def _get(self, url: str, params: _http.Query | None = None) -> Any:
        response = await self._send("GET", url, params=params)
        return response.json()

    async def _post(self, url: str, json: Json) -> Any:
        response = await self._send("POST", url, json=json)
        return response.json()

    @asynccontextmanager
    async def _stream(self, url: str, params: _http.Query | None = None) -> AsyncIterator[httpx.Response]:
        with self._address.errors():
            async with self._http.stream("GET", url, params=params) as response:
                if not response.is_success:
                    await response.aread()
                yield checked(response)
