"""The time of a question over many closed sandboxes."""

import http.client
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import servers
from footprint import Rows
from scale import address, post
from servers import Outgate, run

SANDBOXES = 10_000


def summary(rounds: int, _: int) -> Rows:
    def episode(number: int) -> None:
        post(server, "/v1/sandboxes", {"id": f"s{number}", "addresses": [address(number)], "labels": {"run": "a"}})
        # A host of its own keeps each sandbox's list apart from the others in the index.
        for host in ["origin.test", "refused.test", f"refused-{number}.test"]:
            proxy = http.client.HTTPConnection("127.0.0.1", servers.PROXY, source_address=(address(number), 0))
            proxy.request("GET", f"http://{host}/1k")
            proxy.getresponse().read()
        post(server, f"/v1/sandboxes/s{number}/close", {})

    def seconds() -> float:
        began = time.perf_counter()
        printed = run(f"{server.command} trace summary --label run=a --by host --json")
        elapsed = time.perf_counter() - began
        assert json.loads(printed.partition("\n")[0])["sandboxes"] == SANDBOXES
        return elapsed

    with Outgate(cores="0,1") as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(episode, range(SANDBOXES)))
        yield ["`trace summary` of 10,000 closed sandboxes", f"{statistics.median(seconds() for _ in range(rounds)) * 1000:.0f} ms", "", ""]


MEASUREMENTS: dict[str, Callable[[int, int], Rows]] = {"summary": summary}
