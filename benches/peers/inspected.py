"""The work of the default path, in which each request is read inside TLS, and the peers that can do the same."""

import json
import os
import socket
import ssl
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import costs
import model_origin
import servers
import tunnels
from costs import CONNECTIONS, Work
from servers import HERE, ORIGIN, PROXY, Outgate, Server
from tunnels import BUFFER, Session

HOST, MODEL_PORT = "inspected.test", model_origin.ADDRESS[1]
MODEL_REQUEST_BYTES = 400_000

# It makes one request on a connection, and reads the answer.
Exchange = Callable[[ssl.SSLSocket], Session]

# Each proxy has its own CA, and the cost to the proxy is the same.
CLIENT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
CLIENT.check_hostname, CLIENT.verify_mode = False, ssl.CERT_NONE


def receive(connection: ssl.SSLSocket, is_whole: Callable[[int], bool]) -> Session:
    """Gives `is_whole` the length of each piece that is read into BUFFER, until it says yes."""
    is_first = True
    yield connection
    while True:
        try:
            length = connection.recv_into(BUFFER)
        except ssl.SSLWantReadError:
            yield connection
            continue
        if not length or (is_first and not BUFFER.startswith(b"HTTP/1.1 200")):
            raise ConnectionError(bytes(BUFFER[:length]))
        is_first = False
        if is_whole(length):
            return


def get(name: str, connection: ssl.SSLSocket) -> Session:
    left: int | None = None

    def is_whole(length: int) -> bool:
        nonlocal left
        if left is None:
            left = BUFFER.index(b"\r\n\r\n", 0, length) + 4 + servers.FILES[name]
        left -= length
        return left == 0

    connection.send(f"GET /{name} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
    yield from receive(connection, is_whole)


@cache
def model_request() -> bytes:
    """A conversation whose turns are files of source code, as an agent's are."""
    messages: list[dict[str, str]] = []
    for path in sorted(Path(os.environ["PROJECT"], "control/src").rglob("*.rs")):
        if len(json.dumps(messages)) < MODEL_REQUEST_BYTES:
            messages.append({"role": ["user", "assistant"][len(messages) % 2], "content": path.read_text()[:8000]})
    body = json.dumps({"model": "model", "max_tokens": 1000, "stream": True, "messages": messages})
    assert len(body) >= MODEL_REQUEST_BYTES
    head = f"POST /v1/messages HTTP/1.1\r\nHost: {HOST}:{MODEL_PORT}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def call_model(connection: ssl.SSLSocket) -> Session:
    answer = bytearray()

    def is_whole(length: int) -> bool:
        answer.extend(BUFFER[:length])
        return answer.endswith(b"\r\n0\r\n\r\n")

    connection.setblocking(True)
    connection.sendall(model_request())
    connection.setblocking(False)
    yield from receive(connection, is_whole)
    assert b"message_stop" in answer


def session(exchange: Exchange, port: int, is_kept_alive: bool, is_direct: bool) -> Session:
    while True:
        plain = socket.socket()
        if is_direct:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.connect(tunnels.PROXY)
        else:
            yield from tunnels.connect(plain, f"{HOST}:{port}")
        plain.setblocking(False)
        with CLIENT.wrap_socket(plain, server_hostname=HOST, do_handshake_on_connect=False) as connection:
            while not connection.version():
                try:
                    connection.do_handshake()
                except ssl.SSLWantReadError:
                    yield connection
            yield from exchange(connection)
            while is_kept_alive:
                yield None
                yield from exchange(connection)
        yield None


def curl_over_http2(seconds: int) -> tuple[int, float]:
    """All of its requests share one connection."""
    report = "%{stderr}%{http_version} %{http_code} %{time_total}\n"
    options = f"--silent --no-progress-meter --insecure --parallel --parallel-max {CONNECTIONS} --output /dev/null"
    route = ["--proxy", f"http://127.0.0.1:{PROXY}", "--noproxy", "", f"https://{HOST}/1k?[1-100000000]"]
    command = ["timeout", str(seconds), "curl", *options.split(), "--write-out", report, *route]
    said = subprocess.run(command, capture_output=True, text=True)
    lines = said.stderr.split("\n")[:-1]
    if not lines or not all(line.startswith("2 200 ") for line in lines):
        sys.exit(f"requests failed:\n{said.stderr[-1000:]}")
    times = sorted(float(line.split()[2]) for line in lines)
    return len(times), times[len(times) * 99 // 100]


def nginx(port: int) -> Server:
    """It knows no CONNECT, so it stands in the origin's place."""
    buffering = "proxy_buffering off;" if port == MODEL_PORT else "proxy_max_temp_file_size 0; proxy_buffers 16 64k;"
    site = f"""access_log OWN/log; upstream origin {{ server {ORIGIN}:{port}; keepalive 64; keepalive_requests 100000000; }}
        server {{ listen 127.0.0.1:{PROXY} ssl; server_name {HOST}; ssl_protocols TLSv1.3;
            ssl_certificate {HERE}/origin.pem; ssl_certificate_key {HERE}/origin.key; client_body_buffer_size 1m; {buffering}
            location / {{ proxy_pass https://origin; proxy_http_version 1.1; proxy_set_header Connection "";
                proxy_set_header Host $host; proxy_ssl_protocols TLSv1.3; proxy_ssl_name {HOST};
                proxy_ssl_verify on; proxy_ssl_trusted_certificate {HERE}/ca.pem; }} }}"""
    return servers.nginx(site, PROXY)


def mitmproxy() -> Server:
    """It prints a line for each request, and passes bodies on as they come."""
    options = {"block_list": [f"/!~d {HOST}/403"], "ssl_verify_upstream_trusted_ca": f"{HERE}/ca.pem", "stream_large_bodies": "1m"}
    (HERE / "mitmproxy").mkdir(exist_ok=True)
    (HERE / "mitmproxy/config.yaml").write_text(json.dumps(options))
    return Server(f"mitmdump --set confdir={HERE}/mitmproxy --listen-host 127.0.0.1 --listen-port {PROXY}", "", PROXY)


@cache
def start_model_origin() -> None:
    Server(f"{sys.executable} -B {model_origin.__file__} {HERE}/origin.pem {HERE}/origin.key", "", MODEL_PORT, ORIGIN, "1")


def outgate_with_meter() -> Server:
    start_model_origin()
    rule = f"{{ host = '{HOST}', ports = [{MODEL_PORT}], meter = 'anthropic', addresses = ['{ORIGIN}/32'] }},"
    return Outgate(servers.policy().replace("allow = [", f"allow = [{rule}"))


def work(title: str, exchange: Exchange, connections: int, peers: str, port: int = 443, is_kept_alive: bool = True) -> Work:
    def load(is_direct: bool) -> costs.Load:
        return partial(costs.through_connect, partial(session, exchange, port, is_kept_alive, is_direct), connections)

    known = {"squid": partial(servers.squid, bumps=True), "nginx": partial(nginx, port), "mitmproxy": mitmproxy}
    ours = outgate_with_meter if port == MODEL_PORT else Outgate
    return Work(title, load(False), {name: known[name] for name in peers.split()}, ours, own_loads={"nginx": load(True)})


WORK = {
    "inspected": work("Inspected GET", partial(get, "1k"), CONNECTIONS, "squid nginx mitmproxy"),
    "http2": Work("The same over HTTP/2", curl_over_http2, {"mitmproxy": mitmproxy}),
    "new-inspected": work("New inspected connection, one GET", partial(get, "1k"), CONNECTIONS, "squid mitmproxy", is_kept_alive=False),
    "inspected-bulk": work("Inspected download, 64 MiB", partial(get, "64m"), 1, "nginx mitmproxy"),
    "model": work("400 KB to a model, streamed answer", call_model, 4, "nginx", MODEL_PORT),
}
WORK["inspected-bulk"].bytes_each = servers.FILES["64m"]
