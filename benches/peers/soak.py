"""Mixed load at every broker, to see whether memory or descriptors grow."""

import http.client
import socket
import time
from functools import partial

import inspected
import servers
import tunnels
from footprint import Rows, open_tunnel

QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\6origin\4test\0\0\1\0\1"
MINUTES = 10
INSPECTED_GET = partial(inspected.session, partial(inspected.get, "1k"), 443, True, False)


def ask(port: int, method: str, target: str, status: int, body: bytes | None = None) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, target, body)
    answer = connection.getresponse()
    # A large one is abandoned.
    answer.read(1 << 16)
    assert answer.status == status, (target, answer.status, answer.reason)
    connection.close()


def one_of_everything(number: int) -> None:
    for _ in range(10):
        ask(servers.PROXY, "GET", "http://origin.test/1k", 200)
        ask(servers.PROXY, "GET", f"http://refused-{number}.test/", 403)
        ask(servers.PACKAGES, "GET", "/files/1k", 200)
        open_tunnel().close()
        with socket.socket(type=socket.SOCK_DGRAM) as resolver:
            resolver.settimeout(5)
            resolver.sendto(QUERY, ("127.0.0.1", servers.DNS))
            assert resolver.recv(512)[3] & 15 == 0
    ask(servers.PROXY, "GET", "http://origin.test/16m", 200)
    ask(servers.PACKAGES, "GET", "/files/64m", 200)
    tunnels.drive(INSPECTED_GET, 2, 0.005)
    if number % 20 == 0:
        ask(servers.UPLOAD, "PUT", f"/result-{number}", 201, b"%d\n" % number * 10_000)


def soak(*_: int) -> Rows:
    samples, number = [], 0
    with servers.outgate_with_packages() as server:
        for _minute in range(MINUTES):
            end = time.monotonic() + 60
            while time.monotonic() < end:
                one_of_everything(number := number + 1)
            time.sleep(1)
            samples.append((server.memory() >> 20, sum(len(list((process / "fd").iterdir())) for process in server.family())))
    memory, descriptors = (" ".join(map(str, series)) for series in zip(*samples))
    yield [f"MiB after each minute of {number:,} mixed rounds", memory, "", ""]
    yield ["Descriptors at the same moments", descriptors, "", ""]
