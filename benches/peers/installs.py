"""Real clients with empty caches: through a store that has every package, and from nginx as a plain mirror."""

import json
import os
import shutil
import statistics
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

import servers
from footprint import Rows, seconds_of, timed
from servers import HERE, Outgate, run

PROJECT = Path(os.environ["PROJECT"])
CARGO_HOME = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))


def publish(path: str, contents: bytes) -> None:
    (HERE / "served" / path).parent.mkdir(parents=True, exist_ok=True)
    (HERE / "served" / path).write_bytes(contents)


def race(title: str, packages: str, rounds: int, install: Callable[[str], float]) -> list[str]:
    """`install` is given the root of the mirror to use."""
    roots = [f"http://127.0.0.1:{servers.PACKAGES}", f"http://{servers.ORIGIN}"]
    pairs, sandbox = [], "load"
    with Outgate(servers.policy(packages), "0,1") as server:
        for number in range(rounds * 2):
            run(f"{server.command} sandbox close {sandbox}")
            run(f"{server.command} sandbox open --id {(sandbox := f'install-{number}')} --address 127.0.0.1")
            pairs.append([install(root) for root in roots])
    ours, theirs = (statistics.median(side) for side in zip(*pairs[1:]))
    return timed(title, ours, theirs, "from nginx")


def npm(rounds: int, _: int) -> Rows:
    source, folder = PROJECT / "target/test-packages/npm", HERE / "npm-project"
    if not source.exists():
        sys.exit("run tests/fetch-packages first")
    folder.mkdir()
    shutil.copy(source / "package.json", folder)
    lock = json.loads((source / "package-lock.json").read_text())
    locked = {path: entry for path, entry in lock["packages"].items() if path}
    for path, entry in locked.items():
        name = path.rpartition("node_modules/")[2]
        entry["resolved"] = f"ROOT/npm/{name}/-/{name}-{entry['version']}.tgz"
        publish(entry["resolved"].removeprefix("ROOT/"), (source / Path(entry["resolved"]).name).read_bytes())
    (HERE / "package-lock.json").write_text(json.dumps(lock).replace("ROOT", "https://npm.test"))

    def install(root: str) -> float:
        run(f"rm -rf {folder}/node_modules {folder}/cache")
        (folder / "package-lock.json").write_text(json.dumps(lock).replace("ROOT", root))
        return seconds_of(f"npm ci --cache cache --registry {root}/npm/ --noproxy * --no-audit --no-fund --no-update-notifier", folder)

    packages = f"lockfiles = ['{HERE}/package-lock.json']\nregistries.npm.url = 'https://npm.test/npm/'"
    yield race(f"`npm ci`, {len(locked)} packages", packages, rounds, install)


def cargo(rounds: int, _: int) -> Rows:
    locked = [package for package in tomllib.loads((PROJECT / "Cargo.lock").read_text())["package"] if "checksum" in package]
    publish("cargo/config.json", json.dumps({"dl": f"http://{servers.ORIGIN}/crates/{{crate}}-{{version}}.crate"}).encode())
    publish("index/config.json", json.dumps({"dl": "https://cargo.test/crates/{crate}-{version}.crate"}).encode())
    for package in locked:
        name, file = package["name"].lower(), f"{package['name']}-{package['version']}.crate"
        shelf = f"{name[:2]}/{name[2:4]}" if len(name) > 3 else f"3/{name[0]}" if len(name) == 3 else len(name)
        cached = next(CARGO_HOME.glob(f"registry/index/*/.cache/{shelf}/{name}")).read_bytes().split(b"\0")
        # The mirror lists only what is locked, as Outgate does.
        versions = [one["version"] for one in locked if one["name"] == package["name"]]
        lines = [line for line in cached if line.startswith(b"{") and json.loads(line)["vers"] in versions]
        for root in ["cargo", "index"]:
            publish(f"{root}/{shelf}/{name}", b"\n".join(lines))
        publish(f"crates/{file}", next(CARGO_HOME.glob(f"registry/cache/*/{file}")).read_bytes())

    def install(root: str) -> float:
        run("rm -rf cargo-home; mkdir cargo-home")
        replacing = f"source.crates-io.replace-with = 'mirror'\nsource.mirror.registry = 'sparse+{root}/cargo/'"
        Path("cargo-home/config.toml").write_text(replacing)
        return seconds_of(f"env CARGO_HOME={HERE}/cargo-home cargo fetch --locked --manifest-path {PROJECT}/Cargo.toml")

    packages = f"lockfiles = ['{PROJECT}/Cargo.lock']\nregistries.cargo.url = 'https://cargo.test/index/'"
    yield race(f"`cargo fetch`, {len(locked)} crates", packages, rounds, install)


MEASUREMENTS: dict[str, Callable[[int, int], Rows]] = {"npm": npm, "cargo": cargo}
