"""A real `outgate up`, with one origin on loopback. $OUTGATE names the binary."""

import http.server
import json
import os
import subprocess
import threading

import httpx
import pytest

POLICY = """
version = 1
[fetch]
may_allow = ["*.docs.test"]
[[profiles.held.fetch.allow]]
host = "a.docs.test"
approval = true
[approvals]
wait = "1ms"
[listen]
dns = "127.0.0.1:0"
fetch = "127.0.0.1:0"
packages = "127.0.0.1:0"
upload = "127.0.0.1:0"
[api]
listen = "127.0.0.1:0"
certificate = "api.pem"
key = "api.key"
operators = {{ harness = "harness.token" }}
[upstream]
dns = ["127.0.0.1:1"]
connect_to = {{ "a.docs.test:80" = "127.0.0.1:{port}" }}
"""
CERTIFICATE = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api -keyout api.key -out api.pem"


class Greeting(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"hello")


class Up:
    TOKEN = "0123456789abcdef0123"

    def __init__(self, folder):
        self.folder = folder
        self.start()

    def start(self):
        command = [os.environ["OUTGATE"], "--state", "state", "up", "--json"]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE)
        self.ready = json.loads(self.process.stdout.readline())

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=60)

    def get(self, opened, url):
        return httpx.get(url, proxy=f"http://sandbox:{opened['token']}@{self.ready['listen']['fetch'][0]}", trust_env=False)


@pytest.fixture
def up(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Greeting) as origin:
        threading.Thread(target=origin.serve_forever, daemon=True).start()
        (tmp_path / "outgate.toml").write_text(POLICY.format(port=origin.server_port))
        (tmp_path / "harness.token").write_text(Up.TOKEN)
        subprocess.run([*CERTIFICATE.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
        monkeypatch.setenv("OUTGATE_STATE", str(tmp_path / "state"))
        running = Up(tmp_path)
        yield running
        running.stop()
        origin.shutdown()
