"""What the tests of the Inspect and Harbor plug-ins share: an engine, a task's image, the sites, and the manual's files."""

import functools
import http.server
import json
import os
import re
import ssl
import threading
from pathlib import Path
from typing import Any

from engine import AGENT_IMAGE, start_docker
from host import TOOLS, Host
from machines import DEPLOY, HERE, OUTGATE, run

HARNESSES = Path("/opt/outgate-test-harnesses")
MANUAL = (DEPLOY.parent / "docs/harnesses.md").read_text()
SITES = ["docs.test", "news.test", "grader.test", "answers.test"]
asked: list[str] = []


class Site(http.server.SimpleHTTPRequestHandler):
    """The apt archive under /debian/, and a greeting everywhere else."""

    def do_GET(self) -> None:
        if self.path.startswith("/debian/"):
            return super().do_GET()
        asked.append(self.headers["Host"] + self.path)
        page = f"hello {len(asked)}\n".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, *message: object) -> None:
        pass


def serve_sites() -> None:
    run(f"""
        set -e
        new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=origins -keyout origin-ca.key -out origin-ca.pem
        $new -subj /CN=sites -keyout sites.key -out sites.pem -CA origin-ca.pem -CAkey origin-ca.key \\
            -addext subjectAltName={",".join(f"DNS:{site}" for site in SITES)} -addext basicConstraints=CA:false
        gpg --batch --passphrase '' --quick-generate-key archive@archive.test ed25519
        gpg --export > archive.gpg
        index=dists/stable/main/binary-$(dpkg --print-architecture)
        mkdir -p www/debian/pool www/debian/$index; cd www/debian
        cp {TOOLS}/archive/*.deb pool
        apt-ftparchive packages pool | gzip > $index/Packages.gz
        gzip -dk $index/Packages.gz
        apt-ftparchive release dists/stable | gpg --clearsign > InRelease; mv InRelease dists/stable
    """)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("sites.pem", "sites.key")
    for port in [8080, 8443]:
        server = http.server.ThreadingHTTPServer(("127.0.0.1", port), functools.partial(Site, directory=HERE / "www"))
        if port == 8443:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()


def write(name: str, text: str) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def prepare() -> None:
    """Leaves this folder as the manual has it, with the package installed from its wheel."""
    assert (HARNESSES / "installed").exists(), f"there is no {HARNESSES}; run tests/install-harnesses"
    Host()
    programs = [OUTGATE.parent, HARNESSES / "docker/usr/bin", HARNESSES / "docker/usr/sbin", HARNESSES / "python/bin"]
    os.environ.update(PATH=":".join([*map(str, programs), os.environ["PATH"]]), HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")
    write(".docker/config.json", json.dumps({"cliPluginsExtraDirs": [f"{HARNESSES}/docker/usr/libexec/docker/cli-plugins"]}))
    start_docker()
    serve_sites()
    sources = "deb [signed-by=/archive.gpg] http://archive.test/debian/ stable main"
    write("image/Dockerfile", f"FROM {AGENT_IMAGE}\nCOPY archive.gpg /\nCOPY sources.list /etc/apt/\n")
    write("image/sources.list", sources)
    run("cp archive.gpg image; docker build --tag task:latest image")
    run(f"pip wheel --no-index --no-deps --no-build-isolation {DEPLOY.parent}/python; pip install --no-index outgate-*.whl")

    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", MANUAL, re.DOTALL):
        write(name, text)
    routes = "".join(f'"{site}:443" = "127.0.0.1:8443"\n' for site in SITES)
    with open("outgate.toml", "a") as policy:
        policy.write(f'[upstream]\ndns = ["127.0.0.1:5399"]\nca_files = ["{HERE}/origin-ca.pem"]\n[upstream.connect_to]\n{routes}')
        policy.write('"archive.test:80" = "127.0.0.1:8080"\n"down.test:443" = "127.0.0.1:1"\n')


def run_from_manual(section: str) -> str:
    """Runs the commands under that heading, and returns what they print."""
    script = re.search(rf"\n## {section}\n.*?```sh\n(.*?)```", MANUAL, re.DOTALL)
    assert script
    return run(["bash", "-ec", script[1]]).stdout


def verified(signed: str) -> dict[str, Any]:
    write("receipt.json", signed)
    run('outgate trace verify --receipt receipt.json --key ~/.local/state/outgate/keys/trace.pub')
    receipt = json.loads(signed)["receipt"]
    run(["outgate", "trace", "verify", receipt["sandbox"]])
    return receipt
