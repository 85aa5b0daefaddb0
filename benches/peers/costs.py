"""What a request or a byte costs each server."""

import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import servers
import tunnels
from servers import Outgate, Server, run

CONNECTIONS = 32

# It runs for that many seconds, and returns how many pieces of work were done, and their p99 in seconds.
Load = Callable[[int], tuple[int, float]]


@dataclass
class Work:
    title: str
    load: Load
    peers: dict[str, Callable[[], Server]]
    ours: Callable[[], Server] = Outgate
    bytes_each: int = 0
    # For the peers that a client reaches in another way.
    own_loads: dict[str, Load] = field(default_factory=dict)


@dataclass
class Round:
    rate: float
    p99: float
    cpu: float


def wrk(port: int, script: str, connections: int, seconds: int) -> tuple[int, float]:
    report = """function done(all, latency)
        io.write("result ", all.requests, " ", latency:percentile(99), " ", all.errors.status + all.errors.read + all.errors.write, "\\n") end"""
    Path("load.lua").write_text(f"{script}\n{report}")
    said = run(f"wrk --threads 1 --connections {connections} --duration {seconds} --timeout 30 --script load.lua http://127.0.0.1:{port}")
    done, p99, failed = map(float, said.split("result ")[1].split())
    if failed or not done:
        sys.exit(f"requests failed:\n{said}")
    return int(done), p99 / 1e6


def through_connect(session: Callable[[], tunnels.Session], connections: int, seconds: int) -> tuple[int, float]:
    times = sorted(tunnels.drive(session, connections, seconds))
    return len(times), times[len(times) * 99 // 100]


def dnsperf(seconds: int) -> tuple[int, float]:
    Path("queries").write_text("origin.test A\n")
    said = run(f"dnsperf -s 127.0.0.1 -p {servers.DNS} -d queries -l {seconds} -v")
    times = sorted(map(float, re.findall(r"^> NOERROR \S+ A (\S+)$", said, re.M)))
    if len(times) != int(said.split("Queries sent:")[1].split()[0]):
        sys.exit(f"queries failed:\n{said[-1000:]}")
    return len(times), times[len(times) * 99 // 100]


GET = 'wrk.path = "http://origin.test/1k"; wrk.headers.Host = "origin.test"'
get: Load = partial(wrk, servers.PROXY, GET, CONNECTIONS)
put: Load = partial(wrk, servers.UPLOAD, 'wrk.method = "PUT"; wrk.path = "/result"; wrk.body = io.open("served/16m"):read("*a")', 4)

WORK = {
    "get": Work("1 KiB GET, keep-alive", get, {"squid": servers.squid, "nginx": servers.nginx_proxy, "HAProxy": servers.haproxy}),
    "lone-get": Work("The same on one connection", partial(wrk, servers.PROXY, GET, 1), {"squid": servers.squid, "nginx": servers.nginx_proxy}),
    "tunnel": Work("New tunnel and one request", partial(through_connect, tunnels.short_tunnels, CONNECTIONS), {"squid": servers.squid}),
    "bulk": Work("Download through a tunnel", partial(through_connect, tunnels.bulk_tunnels, 1), {"squid": servers.squid}, bytes_each=tunnels.BULK_BYTES),
    "dns": Work("DNS answer, recorded", dnsperf, {"unbound": servers.unbound}),
    "package": Work(
        "Staged package, 1 KiB",
        partial(wrk, servers.PACKAGES, 'wrk.path = "/files/1k"', CONNECTIONS),
        {"nginx": servers.nginx_files},
        servers.outgate_with_packages,
    ),
    "large-package": Work(
        "Staged package, 64 MiB",
        partial(wrk, servers.PACKAGES, 'wrk.path = "/files/64m"', 2),
        {"nginx": servers.nginx_files},
        servers.outgate_with_packages,
        servers.FILES["64m"],
    ),
    "put": Work("16 MiB PUT", put, {"nginx": servers.nginx_sink}, bytes_each=servers.FILES["16m"]),
}


def measure(server: Server, load: Load, seconds: int) -> Round:
    load(1)
    spent = server.cpu_seconds()
    done, p99 = load(seconds)
    return Round(done / seconds, p99, (server.cpu_seconds() - spent) / done)


def compare(work: Work, rounds: int, seconds: int, is_alone: bool, others: list[str]) -> None:
    """The servers take turns, so that a slow spell of the machine falls on them all."""
    entrants = {"Outgate": work.ours} | {binary: partial(servers.start_from, binary, work.ours) for binary in others}
    entrants |= {} if is_alone else work.peers
    results: dict[str, list[Round]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, start in entrants.items():
            with start() as server:
                results[name].append(measure(server, work.own_loads.get(name, work.load), seconds))
    ours = statistics.median(one.cpu for one in results["Outgate"])
    for name, found in results.items():
        rate, p99, cpu = (statistics.median(getattr(one, field) for one in found) for field in ["rate", "p99", "cpu"])
        gibibytes = work.bytes_each / (1 << 30)
        shown = (f"{rate * gibibytes:.2f} GiB", f"{cpu / gibibytes:.2f} s/GiB") if gibibytes else (f"{rate:,.0f}", f"{cpu * 1e6:.1f} µs")
        title, ratio = (work.title, "") if name == "Outgate" else ("", f"{cpu / ours:.2f}")
        print(f"| {title} | {name} | {shown[0]} | {p99 * 1e3:.1f} ms | {shown[1]} | {ratio} |", flush=True)
