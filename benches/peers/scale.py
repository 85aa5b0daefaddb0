"""What many busy sandboxes, a large project and a full appliance cost."""

import http.client
import json
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import costs
import servers
import tunnels
from footprint import Rows, seconds_of, squids_start, timed
from servers import Outgate

BUSY, FILES, IDLE, CHURN = 1_000, 100_000, 100_000, 5_000
CALLERS = 16


def address(number: int) -> str:
    return f"127.{1 + (number >> 16)}.{number >> 8 & 255}.{number & 255}"


def post(server: Outgate, path: str, body: object) -> None:
    api = http.client.HTTPConnection("outgate")
    api.sock = socket.socket(socket.AF_UNIX)
    api.sock.connect(server.api)
    api.request("POST", path, json.dumps(body))
    response = api.getresponse()
    assert response.status < 300, response.read()
    api.close()


def open_sandbox(server: Outgate, number: int) -> None:
    post(server, "/v1/sandboxes", {"id": f"s{number}", "addresses": [address(number)]})


def for_each(numbers: range, act: Callable[[int], None]) -> float:
    """Returns how many were done in a second."""
    began = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(act, numbers))
    return len(numbers) / (time.perf_counter() - began)


def gets(source: str) -> tunnels.Session:
    with socket.create_connection(tunnels.PROXY, source_address=(source, 0)) as connection:
        while True:
            connection.send(b"GET http://origin.test/1k HTTP/1.1\r\nHost: origin.test\r\n\r\n")
            answer = b""
            while len(answer.partition(b"\r\n\r\n")[2]) < servers.FILES["1k"]:
                yield connection
                piece = connection.recv(4096)
                answer += piece
                if not piece or not answer.startswith(b"HTTP/1.1 200"):
                    raise ConnectionError(answer)
            yield None


def busy(rounds: int, seconds: int) -> Rows:
    def load(sandboxes: int, seconds: int) -> tuple[int, float]:
        sources = (address(number % sandboxes) for number in range(BUSY))
        done, p99 = costs.through_connect(lambda: gets(next(sources)), BUSY, seconds)
        return done, p99

    with Outgate() as server:
        for_each(range(BUSY), partial(open_sandbox, server))
        pairs = [[costs.measure(server, partial(load, sandboxes), seconds).cpu for sandboxes in (BUSY, 1)] for _ in range(rounds)]
    many, one = (statistics.median(side) * 1e6 for side in zip(*pairs))
    yield ["CPU for a GET, 1,000 busy sandboxes", f"{many:.1f} µs", f"{one:.1f} µs for one, on as many connections", f"{many / one:.2f}"]


def large_start(rounds: int, _: int) -> Rows:
    project = servers.HERE / "large-project"
    for number in range(FILES):
        path = project / f"part-{number // 1000}/module-{number // 20}/file-{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"VALUE = {number}\n")
    (project / "outgate.toml").write_text("version = 1\n[upload]\n[[fetch.allow]]\nhost = 'origin.test'\n")
    servers.run("sync")
    times = [seconds_of(f"{servers.OUTGATE} --state ../run-state run -- true", project) for _ in range(rounds * 3)]
    yield timed("`run -- true` among 100,000 files", statistics.median(times), squids_start(rounds), "for squid to start")


def open_and_close(server: Outgate, number: int) -> None:
    open_sandbox(server, number)
    post(server, f"/v1/sandboxes/s{number}/close", {})


def churn(*_: int) -> Rows:
    with Outgate(cores="0,1") as server:
        for_each(range(CHURN), partial(open_and_close, server))
        before = server.memory() >> 20
        rate = for_each(range(CHURN, 2 * CHURN), partial(open_and_close, server))
        yield ["Sandboxes opened and closed", f"{rate:,.0f} a second", "", ""]
        after = server.memory() >> 20
        yield ["Memory after 10,000 of those", f"{after} MiB", f"{before} MiB after 5,000", f"{after / before:.2f}"]


def idle(*_: int) -> Rows:
    with Outgate(cores="0,1") as server:
        rate = for_each(range(IDLE), partial(open_sandbox, server))
        yield ["100,000 idle sandboxes", f"{server.memory() >> 20:,} MiB, opened at {rate:,.0f} a second", "", ""]


MEASUREMENTS: dict[str, Callable[[int, int], Rows]] = {"busy": busy, "large-start": large_start, "churn": churn, "idle": idle}
