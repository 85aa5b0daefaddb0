"""The API's client for ordinary code."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Self, Unpack

import httpx
from httpx_sse import EventSource

from . import _http
from ._http import body, checked, path, query
from .errors import UnreachableError
from .types import Answer, Event, Grouping, Json, Labels, NewSandbox, Opened, Receipt, Selection, Status, SummaryRow, SwitchOptions


class Client:
    """A client of one `outgate up`, or of one shard.

    `address` is the path of the API's socket, or an https URL, which takes an operator's `token` and perhaps a `ca_file`.
    By default it is the socket of the unnamed `up` in $OUTGATE_STATE or in the default state folder.
    """

    def __init__(
        self, address: str | os.PathLike[str] | None = None, *, token: str | None = None, ca_file: str | os.PathLike[str] | None = None
    ) -> None:
        self._address = to = _http.Address(address, token, ca_file)
        transport = httpx.HTTPTransport(uds=to.socket, verify=to.verify)
        self._http = httpx.Client(base_url=to.url, headers=to.headers, transport=transport, timeout=_http.TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disconnect()

    def disconnect(self) -> None:
        """Closes the connections. The sandboxes stay open."""
        self._http.close()

    def open(self, **settings: Unpack[NewSandbox]) -> Opened:
        """Opens a sandbox. Every broker serves it once this returns."""
        opened: Opened = self._post("/v1/sandboxes", body(settings))
        return opened

    @contextmanager
    def sandbox(self, **settings: Unpack[NewSandbox]) -> Iterator[Opened]:
        """Opens a sandbox, and closes it when the block ends. `receipt` then has its receipt."""
        opened = self.open(**settings)
        try:
            yield opened
        finally:
            self.close(opened["id"])

    def switch(self, id: str, profile: str, **options: Unpack[SwitchOptions]) -> None:
        """Gives it another profile and other rules of its own, and cuts what they don't allow."""
        self._send("POST", path("sandboxes", id, "switch"), json=body(options, profile=profile))

    def mark(self, id: str, step: str) -> None:
        """Names the step that its later events carry."""
        self._send("POST", path("sandboxes", id, "mark"), json={"step": step})

    def close(self, id: str, note: str | None = None) -> Receipt:
        """Ends it for good. One that has closed gives the same receipt again."""
        response = self._send("POST", path("sandboxes", id, "close"), json=body({}, note=note))
        return Receipt(response.content)

    def receipt(self, id: str) -> Receipt:
        response = self._send("GET", path("sandboxes", id, "receipt"))
        return Receipt(response.content)

    def show(self, id: str) -> Json:
        return dict(self._get(path("sandboxes", id)))

    def sandboxes(self, labels: Labels | None = None, status: Status | None = None) -> list[Json]:
        """Those that have all these labels, oldest first."""
        return list(self._get("/v1/sandboxes", query(labels, status=status)))

    def processes(self, id: str) -> list[Json]:
        """The processes of an open sandbox of `run` or `attach`."""
        return list(self._get(path("sandboxes", id, "processes")))

    def why(self, id: str) -> Json:
        """Its refusals, each with its rule and its fix."""
        return dict(self._get(path("sandboxes", id, "why")))

    def verify(self, id: str) -> Json:
        """Checks its evidence against the signatures. `ok` is false if that is torn or altered."""
        return dict(self._get(path("sandboxes", id, "verify")))

    def export(self, id: str, file: BinaryIO) -> None:
        """Writes its bundle, with its recording if it has one."""
        with self._stream(path("sandboxes", id, "export")) as response:
            for piece in response.iter_bytes():
                file.write(piece)

    def summary(self, labels: Labels | None = None, by: Grouping = "host") -> list[SummaryRow]:
        """The attempts of the sandboxes that have these labels, the most refused first."""
        return list(self._get("/v1/summary", query(labels, by=by)))

    def events(self, labels: Labels | None = None, *, after: str | None = None, follow: bool = False) -> Iterator[Event]:
        """Their events, each once. A connection that breaks is made again, for up to a minute."""
        cursor = _http.EventCursor(labels, after, follow)
        while True:
            try:
                with self._stream("/v1/events", cursor.query()) as response:
                    cursor.connected()
                    for sent in EventSource(response).iter_sse():
                        yield from cursor.take(sent)
                if not follow:
                    return
            except UnreachableError:
                if not cursor.may_reconnect():
                    raise
            time.sleep(_http.RECONNECT_PAUSE)

    def stop(self, **which: Unpack[Selection]) -> list[Json]:
        """Cuts sandboxes off, until they are resumed."""
        return list(self._post("/v1/stop", body(which)))

    def resume(self, **which: Unpack[Selection]) -> list[Json]:
        return list(self._post("/v1/resume", body(which)))

    def approvals(self, sandbox: str | None = None, *, all: bool = False) -> list[Json]:
        """The open questions and the answers that still hold. With `all`, also those that have run out."""
        return list(self._get("/v1/approvals", query(sandbox=sandbox, all=all)))

    def approve(self, id: str, **terms: Unpack[Answer]) -> Json:
        return dict(self._post(path("approvals", id, "approve"), body(terms)))

    def deny(self, id: str, note: str | None = None) -> Json:
        return dict(self._post(path("approvals", id, "deny"), body({}, note=note)))

    def revoke(self, id: str, note: str | None = None) -> Json:
        return dict(self._post(path("approvals", id, "revoke"), body({}, note=note)))

    def break_glass(self, id: str, *, reason: str, ttl: str, host: str | None = None) -> Json:
        """Lets a sandbox reach hosts that no rule allows, briefly and on the record."""
        return dict(self._post(path("sandboxes", id, "break-glass"), body({}, reason=reason, ttl=ttl, host=host)))

    def reload(self) -> Json:
        """Has Outgate read its policy file again."""
        return dict(self._post("/v1/policy/reload", {}))

    def authority(self) -> str:
        """The CA that sandboxes must trust, in PEM."""
        response = self._send("GET", "/v1/authority")
        return response.text

    def _send(self, method: str, url: str, *, json: Json | None = None, params: _http.Query | None = None) -> httpx.Response:
        with self._address.errors():
            return checked(self._http.request(method, url, json=json, params=params))

    def _get(self, url: str, params: _http.Query | None = None) -> Any:
        response = self._send("GET", url, params=params)
        return response.json()

    def _post(self, url: str, json: Json) -> Any:
        response = self._send("POST", url, json=json)
        return response.json()

    @contextmanager
    def _stream(self, url: str, params: _http.Query | None = None) -> Iterator[httpx.Response]:
        with self._address.errors():
            with self._http.stream("GET", url, params=params) as response:
                if not response.is_success:
                    response.read()
                yield checked(response)
