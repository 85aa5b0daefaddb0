"""Load that no stock tool makes through CONNECT, and as a program, the origin of the tunnels that aren't inspected.

That origin plays TLS's two round trips with filler after a real ClientHello, so that its core isn't spent on keys.
"""

import select
import socket
import ssl
import time
from collections.abc import Callable, Iterator

PROXY = ("127.0.0.1", 3128)
ORIGIN = ("127.0.0.10", 8443)
HANDSHAKE_BYTES, ANSWER_BYTES, BULK_BYTES = 2048, 1024, 64 << 20
BUFFER = bytearray(1 << 20)

# It yields the socket on which it waits to read, and None each time that it has finished a piece of work.
Session = Iterator[socket.socket | None]


def make_hello() -> bytes:
    outgoing = ssl.MemoryBIO()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="origin.test").do_handshake()
    except ssl.SSLWantReadError:
        pass
    return outgoing.read()


HELLO = make_hello()


def take(connection: socket.socket, count: int) -> Session:
    while count > 0:
        yield connection
        if not (got := connection.recv_into(BUFFER)):
            raise ConnectionError("the tunnel ended early")
        count -= got


def connect(connection: socket.socket, authority: str) -> Session:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect(PROXY)
    connection.send(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
    yield connection
    if b" 200 " not in (answer := connection.recv(4096)):
        raise ConnectionError(answer)


def use_tunnel(connection: socket.socket, request: bytes, answer_bytes: int) -> Session:
    yield from connect(connection, "origin.test:8443")
    connection.send(HELLO)
    yield from take(connection, HANDSHAKE_BYTES)
    connection.send(request)
    yield from take(connection, answer_bytes)


def short_tunnels() -> Session:
    while True:
        with socket.socket() as connection:
            yield from use_tunnel(connection, b"short".ljust(200), ANSWER_BYTES)
        yield None


def bulk_tunnels() -> Session:
    while True:
        with socket.socket() as connection:
            yield from use_tunnel(connection, b"bulk", BULK_BYTES)
        yield None


def drive(make: Callable[[], Session], at_once: int, seconds: float) -> list[float]:
    """Returns how long each piece of work took. What is under way at the end is finished."""
    poller, times, end = select.epoll(), [], time.perf_counter() + seconds
    waiting: dict[int, tuple[Session, float]] = {}

    def advance(session: Session, began: float) -> None:
        while (connection := next(session)) is None:
            now = time.perf_counter()
            times.append(now - began)
            if (began := now) > end:
                return
        waiting[connection.fileno()] = (session, began)
        try:
            poller.register(connection, select.EPOLLIN)
        except FileExistsError:
            pass

    for _ in range(at_once):
        advance(make(), time.perf_counter())
    while waiting:
        if not (ready := poller.poll(10)):
            raise TimeoutError("the proxy has stalled")
        for descriptor, _ in ready:
            if descriptor in waiting:
                advance(*waiting.pop(descriptor))
    return times


def serve() -> None:
    listener, poller, filler = socket.create_server(ORIGIN, backlog=8192), select.epoll(), bytes(BULK_BYTES)
    connections: dict[int, socket.socket] = {}
    poller.register(listener, select.EPOLLIN)
    while True:
        for descriptor, _ in poller.poll():
            if descriptor == listener.fileno():
                connection, _ = listener.accept()
                connections[connection.fileno()] = connection
                poller.register(connection, select.EPOLLIN)
                continue
            try:
                if said := connections[descriptor].recv(4096):
                    size = BULK_BYTES if said == b"bulk" else ANSWER_BYTES if said.startswith(b"short") else HANDSHAKE_BYTES
                    connections[descriptor].sendall(memoryview(filler)[:size])
                    continue
            except ConnectionError:
                pass
            connections.pop(descriptor).close()


if __name__ == "__main__":
    serve()
