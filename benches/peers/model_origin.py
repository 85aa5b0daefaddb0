"""A program that answers a model's request over TLS, with a stream of events."""

import json
import socket
import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADDRESS = ("127.0.0.10", 8444)
DELTAS, PAUSE_SECONDS = 50, 0.001


def event(kind: str, **members: object) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **members})}\n\n".encode()


EVENTS = [
    event("message_start", message={"id": "msg_1", "model": "model", "usage": {"input_tokens": 100_000, "output_tokens": 1}}),
    *[event("content_block_delta", index=0, delta={"type": "text_delta", "text": "a few more words"})] * DELTAS,
    event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": DELTAS * 4}),
    event("message_stop"),
]


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in [*EVENTS, b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            time.sleep(PAUSE_SECONDS)


def serve(certificate: str, key: str) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = ThreadingHTTPServer(ADDRESS, Model)
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()


if __name__ == "__main__":
    serve(*sys.argv[1:])
