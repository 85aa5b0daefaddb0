"""Runs the measurements that are named, or all but `soak`, and prints a table of each kind."""

import argparse
import shutil
import sys

import batches
import costs
import footprint
import inspected
import installs
import scale
import servers
import sharing
import soak

PROGRAMS = "squid nginx haproxy mitmdump unbound wrk dnsperf openssl curl npm uv cargo".split()


def main() -> None:
    others = footprint.MEASUREMENTS | installs.MEASUREMENTS | sharing.MEASUREMENTS | batches.MEASUREMENTS | scale.MEASUREMENTS | {"soak": soak.soak}
    work = costs.WORK | inspected.WORK
    names = [*work, *others]
    parser = argparse.ArgumentParser(prog="benches/peers/run")
    parser.add_argument("names", nargs="*", metavar="NAME", help=" ".join(names))
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--seconds", type=int, default=3, help="of one round")
    parser.add_argument("--alone", action="store_true", help="leave the peers out of the first table, as for profiling")
    parser.add_argument("--against", action="append", default=[], metavar="PATH", help="another build, from the project's folder, to take turns in the first table")
    parser.add_argument("--check", action="store_true", help="only see that nothing is missing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no measurement {unknown.pop()}; choose from {' '.join(names)}")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(f"install {', '.join(missing)} first")
    if not installs.PACKAGES.exists():
        sys.exit("run tests/fetch-packages first")
    if options.check:
        return

    servers.set_the_stage()
    chosen = options.names or names[:-1]
    print("| Work | Server | Done in a second | p99 | CPU for each | Its CPU over ours |\n|---|---|---|---|---|---|")
    for name in filter(chosen.__contains__, work):
        costs.compare(work[name], options.rounds, options.seconds, options.alone, [str(installs.PROJECT / path) for path in options.against])
    print("\n| Measure | Outgate | Compared with | Ratio |\n|---|---|---|---|")
    for name in filter(chosen.__contains__, others):
        for row in others[name](options.rounds, options.seconds):
            print(f"| {' | '.join(row)} |", flush=True)


main()
