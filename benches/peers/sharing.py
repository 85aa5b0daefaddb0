"""Memory where many sandboxes have nearly the same pins, or ask for the same listings."""

import base64
import hashlib
import http.client
import json
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import servers
from footprint import Rows
from installs import publish
from scale import address, post
from servers import Outgate, run

SANDBOXES, ENTRIES, OWN_ENTRIES = 10_000, 1_500, 15
RESOLVERS, LISTINGS, LISTING_BYTES = 50, 1_000, 450_000_000
REGISTRY = "[packages.registries.npm]\nurl = 'http://origin.test/shared/'\n"


def open_sandbox(server: Outgate, number: int, lockfiles: dict[str, str]) -> None:
    post(server, "/v1/sandboxes", {"addresses": [address(number)], "lockfiles": lockfiles})


def get(number: int, path: str) -> int:
    """Returns the size of the body."""
    broker = http.client.HTTPConnection("127.0.0.1", servers.PACKAGES, source_address=(address(number), 0))
    broker.request("GET", path)
    response = broker.getresponse()
    assert response.status == 200, response.read()
    return sum(len(block) for block in iter(lambda: response.read(1 << 20), b""))


def peak_during(server: Outgate, work: Callable[[], object]) -> str:
    """The most that all of Outgate's processes held together, looked at twice a second."""
    sizes = [server.memory()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            sizes.append(server.memory())

    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return f"{max(*sizes, server.memory()) >> 20:,} MiB"


def entry(name: str) -> str:
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(name.encode()).digest()).decode()
    resolved = f"http://origin.test/shared/{name}/-/{name}-1.0.0.tgz"
    return f'"node_modules/{name}":' + json.dumps({"version": "1.0.0", "resolved": resolved, "integrity": integrity})


def lockfiles(*_: int) -> Rows:
    publish("shared/common-0/-/common-0-1.0.0.tgz", b"common-0")
    common = ",".join(entry(f"common-{position}") for position in range(ENTRIES - OWN_ENTRIES))

    def use(number: int) -> None:
        get(number, "/npm/common-0/-/common-0-1.0.0.tgz")

    def start(number: int) -> None:
        own = ",".join(entry(f"common-{position * 97}-of-{number}") for position in range(OWN_ENTRIES))
        open_sandbox(server, number, {"package-lock.json": f'{{"lockfileVersion":3,"packages":{{{common},{own}}}}}'})
        use(number)

    def work() -> None:
        list(pool.map(start, range(SANDBOXES)))
        run(f"{server.command} policy reload")
        list(pool.map(use, range(SANDBOXES)))

    with Outgate(f"version = 1\n{REGISTRY}", "0,1") as server, ThreadPoolExecutor(4) as pool:
        yield ["Peak memory, 10,000 sandboxes with their own lockfiles", peak_during(server, work), "", ""]


def listings(*_: int) -> Rows:
    # As in a real tree, the listing of rank N is one Nth the size of the largest.
    largest = LISTING_BYTES / sum(1 / rank for rank in range(1, LISTINGS + 1))
    manifest = {"devDependencies": {f"tool-{number}": "^1.0.0" for number in range(120)}, "dist": {"shasum": "0" * 40}}
    for rank in range(1, LISTINGS + 1):
        versions = {f"1.0.{patch}": manifest for patch in range(round(largest / rank / len(json.dumps(manifest))))}
        publish(f"shared/listed-{rank}/index.json", json.dumps({"versions": versions}).encode())

    def resolve(number: int) -> int:
        ranks = random.Random(number).sample(range(1, LISTINGS + 1), LISTINGS)
        with ThreadPoolExecutor(15) as sockets:
            return sum(sockets.map(lambda rank: get(number, f"/npm/listed-{rank}"), ranks))

    def work() -> None:
        assert min(pool.map(resolve, range(RESOLVERS))) > LISTING_BYTES * 0.9

    with Outgate(f"version = 1\n[packages]\nunpinned = 'record'\n{REGISTRY}", "0,1") as server, ThreadPoolExecutor(RESOLVERS) as pool:
        for number in range(RESOLVERS):
            open_sandbox(server, number, {})
        yield ["Peak memory, 50 sandboxes reading 450 MB of listings each", peak_during(server, work), "", ""]


MEASUREMENTS: dict[str, Callable[[int, int], Rows]] = {one.__name__: one for one in [lockfiles, listings]}
