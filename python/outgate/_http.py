"""What the sync and async clients share: the connection's settings, and the forms of requests and errors."""

import json
import os
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
from httpx_sse import ServerSentEvent

from .errors import ApiError, OutgateError, UnreachableError
from .types import Event, Json, Labels

Query = list[tuple[str, str | int | float | bool | None]]

# Closing waits for the brokers to finish the sandbox's trace.
TIMEOUT = httpx.Timeout(300, connect=10)
RECONNECT_PAUSE = 0.5
RECONNECT_LIMIT = 60


class Address:
    """Where the API is: a Unix socket, or an https URL with an operator's token."""

    def __init__(self, address: str | os.PathLike[str] | None, token: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        self.name = os.fspath(address or default_socket())
        is_url = "://" in self.name
        if is_url and not self.name.startswith("https://"):
            raise OutgateError(f"{self.name} is not an https URL; give one, or the path of the API's socket")
        self.url = self.name if is_url else "http://outgate"
        self.socket = None if is_url else self.name
        self.headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self.verify = ssl.create_default_context(cafile=ca_file)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turns a failure to connect into an error that names this address."""
        try:
            yield
        except httpx.TransportError as error:
            raise UnreachableError(f"Outgate's API at {self.name} does not answer: {error!r}; is `outgate up` running?") from error


def default_socket() -> Path:
    """The socket of an `outgate up` with no name, in $OUTGATE_STATE or else in the default state folder."""
    default = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "outgate"
    return Path(os.environ.get("OUTGATE_STATE") or default) / "instances/default/api.sock"


def path(collection: str, id: str, action: str = "") -> str:
    # A URL library would resolve an ID of dots as a step up the path.
    return f"/v1/{collection}/{quote(id, safe='').replace('.', '%2E')}{action and '/'}{action}"


def body(options: Mapping[str, object], **more: object) -> Json:
    """A request's body, with each rule that is only a host written as a table."""
    merged: Json = {key: value for key, value in {**options, **more}.items() if value is not None}
    if isinstance(merged.get("allow"), str):
        raise TypeError("`allow` takes a list of hosts and rules; put this one in a list")
    if "labels" in merged:
        merged["labels"] = {key: str(value) for key, value in merged["labels"].items()}
    if isinstance(merged.get("ttl"), int):
        merged["ttl"] = f"{merged['ttl']}s"
    if "allow" in merged:
        merged["allow"] = [{"host": rule} if isinstance(rule, str) else dict(rule) for rule in merged["allow"]]
    return merged


def query(labels: Labels | None = None, **more: str | bool | None) -> Query:
    pairs: Query = [("label", f"{key}={value}") for key, value in (labels or {}).items()]
    return pairs + [(key, value) for key, value in more.items() if value]


def checked(response: httpx.Response) -> httpx.Response:
    """The response, unless it is an error. An error's body must have been read."""
    if response.is_success:
        return response
    is_problem = "problem+json" in response.headers.get("content-type", "")
    raise ApiError(response.status_code, response.json()["detail"] if is_problem else f"status {response.status_code}: {response.text}")


class EventCursor:
    """How far a stream of events has been read, over any number of connections."""

    def __init__(self, labels: Labels | None, after: str | None, follow: bool) -> None:
        self._labels = labels
        self._after = after
        self._follow = follow
        self._broken_since: float | None = None
        self._has_connected = False

    def query(self) -> Query:
        return query(self._labels, after=self._after, follow=self._follow)

    def connected(self) -> None:
        self._has_connected, self._broken_since = True, None

    def take(self, sent: ServerSentEvent) -> Iterator[Event]:
        if sent.event == "error":
            raise ApiError(503, sent.json()["detail"])
        if sent.data:
            self._after = sent.id
            yield Event(sent.id, json.loads(sent.data))

    def may_reconnect(self) -> bool:
        """Whether to try again after the connection has failed."""
        self._broken_since = self._broken_since or time.monotonic()
        return self._has_connected and time.monotonic() - self._broken_since < RECONNECT_LIMIT
