"""An apt archive and a web page at https://apt.test, under a CA that only the brokers are told of."""

import functools
import http.server
import ssl
import threading

from host import TOOLS
from machines import HERE, run

# What is installed inside is beside the point here, so these are ordinary requests and need no pins.
RULES = f"""
[upload]

[[fetch.allow]]
host = "apt.test"
methods = ["GET"]

[upstream]
ca_files = ["{HERE}/origin-ca.pem"]
connect_to = {{ "apt.test:443" = "127.0.0.1:8443" }}
"""
INSTALL_CA_CERTIFICATES = """
    echo 'deb [trusted=yes] https://apt.test/ ./' > /etc/apt/sources.list
    apt-get update --error-on=any
    DEBIAN_FRONTEND=noninteractive apt-get install --yes ca-certificates
"""
# With no variable, so that only the system's own store can make it work.
FETCH = "env -i curl --silent --show-error --fail https://apt.test/Release"


def serve_archive():
    run("""
        set -e
        new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=origins -keyout origin-ca.key -out origin-ca.pem
        $new -subj /CN=apt.test -keyout apt.key -out apt.pem -CA origin-ca.pem -CAkey origin-ca.key \\
            -addext subjectAltName=DNS:apt.test -addext basicConstraints=CA:false
    """)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("apt.pem", "apt.key")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=TOOLS / "archive")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 8443), handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
