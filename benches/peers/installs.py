"""Real clients with empty caches: through Outgate with an empty store or a full one, and from nginx as a plain mirror."""

import hashlib
import json
import os
import shutil
import statistics
import tomllib
from collections.abc import Callable
from pathlib import Path

import servers
from footprint import Rows, seconds_of, timed
from servers import HERE, Outgate, run

PROJECT = Path(os.environ["PROJECT"])
PACKAGES = PROJECT / "target/test-packages"
CARGO_HOME = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
WHEEL_FOLDERS = ["python", "python-more", "pytest", "backend"]


def publish(path: str, contents: bytes) -> None:
    (HERE / "served" / path).parent.mkdir(parents=True, exist_ok=True)
    (HERE / "served" / path).write_bytes(contents)


def race(title: str, packages: str, rounds: int, install: Callable[[Outgate | None], float]) -> Rows:
    """`install` is given Outgate, or nothing for the plain mirror."""
    times: dict[str, list[tuple[float, float]]] = {"empty": [], "full": []}
    for _ in range(rounds * 2):
        with Outgate(servers.policy(packages), "0,1") as server:
            times["empty"].append((install(server), install(None)))
            run(f"{server.command} sandbox close load")
            run(f"{server.command} sandbox open --id again --address 127.0.0.1")
            times["full"].append((install(server), install(None)))
    for store, pairs in times.items():
        ours, theirs = (statistics.median(side) for side in zip(*pairs))
        yield timed(f"{title}, {store} store", ours, theirs, "from nginx")


def mirror(server: Outgate | None) -> str:
    return f"http://127.0.0.1:{servers.PACKAGES}" if server else f"http://{servers.ORIGIN}"


def npm(rounds: int, _: int) -> Rows:
    source, folder = PACKAGES / "npm", HERE / "npm-project"
    folder.mkdir()
    shutil.copy(source / "package.json", folder)
    lock = json.loads((source / "package-lock.json").read_text())
    locked = {path: entry for path, entry in lock["packages"].items() if path}
    for path, entry in locked.items():
        name = path.rpartition("node_modules/")[2]
        entry["resolved"] = f"ROOT/npm/{name}/-/{name}-{entry['version']}.tgz"
        publish(entry["resolved"].removeprefix("ROOT/"), (source / Path(entry["resolved"]).name).read_bytes())
    (HERE / "package-lock.json").write_text(json.dumps(lock).replace("ROOT", "https://npm.test"))

    def install(server: Outgate | None) -> float:
        root = mirror(server)
        run(f"rm -rf {folder}/node_modules {folder}/cache")
        (folder / "package-lock.json").write_text(json.dumps(lock).replace("ROOT", root))
        return seconds_of(f"npm ci --cache cache --registry {root}/npm/ --noproxy * --no-audit --no-fund --no-update-notifier", folder)

    packages = f"lockfiles = ['{HERE}/package-lock.json']\nregistries.npm.url = 'https://npm.test/npm/'"
    yield from race(f"`npm ci`, {len(locked)} packages", packages, rounds, install)


def uv(rounds: int, _: int) -> Rows:
    folder = HERE / "uv-project"
    wheels = {wheel.name.split("-")[0].replace("_", "-"): wheel for part in WHEEL_FOLDERS for wheel in (PACKAGES / part).glob("*.whl")}
    folder.mkdir()
    (folder / "pyproject.toml").write_text(f"[project]\nname = 'app'\nversion = '1'\ndependencies = {list(wheels)}\n")
    needs = ", ".join(f"{{ name = '{name}' }}" for name in wheels)
    lock = f"version = 1\nrequires-python = '>=3.11'\n[[package]]\nname = 'app'\nversion = '1'\nsource.virtual = '.'\ndependencies = [{needs}]\n"
    for name, wheel in wheels.items():
        url, digest = f"https://pypi.test/wheels/{wheel.name}", hashlib.sha256(wheel.read_bytes()).hexdigest()
        listing = {"meta": {"api-version": "1.0"}, "name": name, "files": [{"filename": wheel.name, "url": url, "hashes": {"sha256": digest}}]}
        publish(f"wheels/{wheel.name}", wheel.read_bytes())
        publish(f"simple/{name}/index.json", json.dumps(listing).encode())
        lock += f"""[[package]]
            name = '{name}'
            version = '{wheel.name.split("-")[1]}'
            source.registry = 'https://pypi.test/simple'
            wheels = [{{ url = '{url}', hash = 'sha256:{digest}' }}]\n"""
    (folder / "uv.lock").write_text(lock)

    def install(server: Outgate | None) -> float:
        """The lockfile names its registry, so both sides use TLS."""
        run(f"rm -rf {folder}/.venv {folder}/cache")
        route = f"SSL_CERT_FILE={HERE}/ca.pem"
        if server:
            bundle = run(f'eval "$({server.command} env)"; printf %s "$SSL_CERT_FILE"')
            route = f"SSL_CERT_FILE={bundle} HTTPS_PROXY={mirror(server)}"
        return seconds_of(f"env -i {route} {shutil.which('uv')} sync --frozen --cache-dir cache --python /usr/bin/python3", folder)

    packages = f"lockfiles = ['{folder}/uv.lock']\nregistries.pypi.url = 'https://pypi.test/simple/'"
    yield from race(f"`uv sync`, {len(wheels)} wheels", packages, rounds, install)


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

    def install(server: Outgate | None) -> float:
        root = mirror(server)
        run("rm -rf cargo-home; mkdir cargo-home")
        replacing = f"source.crates-io.replace-with = 'mirror'\nsource.mirror.registry = 'sparse+{root}/cargo/'"
        Path("cargo-home/config.toml").write_text(replacing)
        return seconds_of(f"env CARGO_HOME={HERE}/cargo-home cargo fetch --locked --manifest-path {PROJECT}/Cargo.toml")

    packages = f"lockfiles = ['{PROJECT}/Cargo.lock']\nregistries.cargo.url = 'https://cargo.test/index/'"
    yield from race(f"`cargo fetch`, {len(locked)} crates", packages, rounds, install)


MEASUREMENTS: dict[str, Callable[[int, int], Rows]] = {"npm": npm, "uv": uv, "cargo": cargo}
