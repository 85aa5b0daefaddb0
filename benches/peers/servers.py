"""The origin, the peers and Outgate. Each that is measured has a log and runs on core 0."""

import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

OUTGATE = os.environ["OUTGATE"]
HERE = Path.cwd()
ORIGIN = "127.0.0.10"
ORIGIN_NAMES = ["origin.test", "inspected.test", "files.test", "npm.test", "pypi.test", "cargo.test"]
PROXY, DNS, PACKAGES, UPLOAD = 3128, 5353, 3141, 3900
FILES = {"1k": 1 << 10, "16m": 16 << 20, "64m": 64 << 20}


def run(command: str) -> str:
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


class Server:
    """It works in a folder of its own, where `settings` is the file `conf`."""

    def __init__(self, command: str, settings: str, port: int, host: str = "127.0.0.1", cores: str = "0") -> None:
        self.folder = Path(tempfile.mkdtemp(dir=HERE))
        self.folder.chmod(0o777)
        (self.folder / "conf").write_text(settings.replace("OWN", str(self.folder)))
        log, began = (self.folder / "output").open("w"), time.perf_counter()
        words = ["taskset", "--cpu-list", cores, *command.replace("OWN", str(self.folder)).split()]
        self.process = subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log, start_new_session=True)
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((host, port)) == 0:
                    break
            if self.process.poll() is not None:
                sys.exit(f"{command} ended:\n{self.output()}")
            time.sleep(0.001)
        self.start_seconds = time.perf_counter() - began

    def output(self) -> str:
        return (self.folder / "output").read_text()

    def family(self) -> Iterator[Path]:
        pending = [str(self.process.pid)]
        while pending:
            yield (process := Path("/proc") / pending.pop())
            pending += subprocess.run(["pgrep", "--parent", process.name], capture_output=True, text=True).stdout.split()

    def cpu_seconds(self) -> float:
        """Of all its processes, in the kernel too."""
        fields = [text.rpartition(")")[2].split() for text in self.read_each("stat")]
        return sum(int(ticks) for one in fields for ticks in one[11:15]) / os.sysconf("SC_CLK_TCK")

    def memory_of_each(self) -> list[int]:
        """Proportional set sizes in bytes, from the first process on."""
        return [int(text.split("Pss:")[1].split()[0]) << 10 for text in self.read_each("smaps_rollup") if text]

    def memory(self) -> int:
        return sum(self.memory_of_each())

    def read_each(self, name: str) -> Iterator[str]:
        for process in self.family():
            try:
                yield (process / name).read_text()
            except (FileNotFoundError, ProcessLookupError):
                continue

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        family = [int(process.name) for process in self.family()]
        subprocess.run(["kill", f"-{signal.SIGKILL}", *map(str, family)], capture_output=True)
        for pid in family:
            try:
                os.waitpid(pid, 0)
            except ChildProcessError:
                continue
        shutil.rmtree(self.folder)
        os.sync()


def set_the_stage() -> None:
    run("ip link set lo up; mount -t tmpfs none /dev/shm; mkdir served")
    run("sysctl -w net.ipv4.tcp_tw_reuse=1 net.core.somaxconn=8192")
    Path("hosts").write_text(f"127.0.0.1 localhost\n{ORIGIN} {' '.join(ORIGIN_NAMES)}\n")
    Path("resolv.conf").write_text("nameserver 127.0.0.11\n")
    run("mount --bind hosts /etc/hosts && mount --bind resolv.conf /etc/resolv.conf")
    for name, size in FILES.items():
        Path("served", name).write_bytes(os.urandom(size))
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    run(f"{request} -subj /CN=authority -keyout ca.key -out ca.pem; chmod a+r ca.key")
    names = ",".join(f"DNS:{name}" for name in ORIGIN_NAMES)
    extensions = f"-addext subjectAltName={names} -addext basicConstraints=CA:FALSE"
    run(f"{request} -subj /CN=origin -CA ca.pem -CAkey ca.key {extensions} -keyout origin.key -out origin.pem")
    site = f"""access_log off; open_file_cache max=4096;
        server {{ listen {ORIGIN}:80; listen {ORIGIN}:443 ssl http2; root {HERE}/served; ssl_protocols TLSv1.3;
        ssl_certificate {HERE}/origin.pem; ssl_certificate_key {HERE}/origin.key; index index.json; }}"""
    nginx(site, 80, ORIGIN, "1")
    Server(f"{sys.executable} -B {Path(__file__).with_name('tunnels.py')}", "", 8443, ORIGIN, "1")


def nginx(site: str, port: int, host: str = "127.0.0.1", cores: str = "0") -> Server:
    temporary = "".join(f"{kind}_temp_path OWN/{kind};" for kind in "client_body proxy fastcgi uwsgi scgi".split())
    settings = f"""daemon off; pid OWN/pid; error_log stderr; events {{ worker_connections 4096; }}
        http {{ {temporary} sendfile on; tcp_nopush on; keepalive_requests 100000000; {site} }}"""
    return Server("nginx -e stderr -c OWN/conf", settings, port, host, cores)


def nginx_proxy() -> Server:
    site = f"""access_log OWN/log; upstream origin {{ server {ORIGIN}; keepalive 64; keepalive_requests 100000000; }}
        server {{ listen 127.0.0.1:{PROXY} default_server; return 403; }}
        server {{ listen 127.0.0.1:{PROXY}; server_name origin.test; location / {{
            proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_set_header Host $host; }} }}"""
    return nginx(site, PROXY)


def nginx_files() -> Server:
    site = f"access_log OWN/log; server {{ listen 127.0.0.1:{PACKAGES}; location /files/ {{ alias {HERE}/served/; }} }}"
    return nginx(site, PACKAGES)


def nginx_sink() -> Server:
    site = f"access_log OWN/log; server {{ listen 127.0.0.1:{UPLOAD}; root OWN; dav_methods PUT; client_max_body_size 100m; }}"
    return nginx(site, UPLOAD)


def haproxy() -> Server:
    settings = f"""
global
    nbthread 1
    maxconn 1024
    log stdout format raw local0
defaults
    mode http
    log global
    option httplog
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen proxy
    bind 127.0.0.1:{PROXY}
    http-request deny unless {{ hdr(host) -i origin.test }}
    server origin {ORIGIN}:80
"""
    return Server("haproxy -db -f conf", settings, PROXY)


def squid(bumps: bool = False, cores: str = "0") -> Server:
    bumping = f""" ssl-bump tls-cert={HERE}/ca.pem tls-key={HERE}/ca.key
        sslcrtd_program /usr/lib/squid/security_file_certgen
        tls_outgoing_options cafile={HERE}/ca.pem
        acl first at_step SslBump1
        ssl_bump peek first
        ssl_bump bump all"""
    settings = f"""http_port 127.0.0.1:{PROXY}{bumping if bumps else ""}
        acl allowed dstdomain -n origin.test inspected.test
        http_access allow allowed
        http_access deny all
        cache deny all
        access_log daemon:OWN/log
        cache_log OWN/notes
        pid_filename none
        netdb_filename none
        pinger_enable off
        visible_hostname squid.test"""
    return Server("squid -N -f OWN/conf", settings, PROXY, cores=cores)


def unbound() -> Server:
    settings = f"""server:
        interface: 127.0.0.1@{DNS}
        username: ""
        chroot: ""
        directory: "OWN"
        pidfile: ""
        use-syslog: no
        logfile: "OWN/log"
        log-queries: yes
        local-zone: "." always_nxdomain
        local-zone: "origin.test." static
        local-data: "origin.test. A {ORIGIN}"
    """
    return Server("unbound -d -c conf", settings, DNS)


def policy(packages: str = "", rules: int = 0) -> str:
    def pin(name: str) -> str:
        digest = hashlib.sha256(Path("served", name).read_bytes()).hexdigest()
        return f"{{ url = 'https://files.test/{name}', hash = 'sha256:{digest}' }}"

    routes = "\n".join(f"'{name}:443' = '{ORIGIN}:443'" for name in ORIGIN_NAMES[2:])
    return f"""version = 1
        trace.max_bytes = "100GiB"
        limits.max_connections = 8192
        artifacts.max_disk = "1000GiB"
        upload = {{ max_total = "1000GiB", max_files = 1000000 }}
        [upstream]
        ca_files = ["{HERE}/ca.pem"]
        [upstream.connect_to]
        {routes}
        [packages]
        max_bytes_out = "100GiB"
        files = [{pin("1k")}, {pin("64m")}]
        {packages}
        [fetch]
        max_bytes_out = "1000GiB"
        allow = [
            {"".join(f"{{ host = '{'*.' * (number % 2)}host-{number}.test' }}," for number in range(rules))}
            {{ host = "origin.test", ports = [80, 8443], inspect = false, addresses = ["{ORIGIN}/32"] }},
            {{ host = "inspected.test", methods = ["GET"], addresses = ["{ORIGIN}/32"] }},
        ]"""


class Outgate(Server):
    """An appliance, on which 127.0.0.1 is the sandbox `load`."""

    def __init__(self, settings: str = "", cores: str = "0", port: int = PROXY) -> None:
        super().__init__(f"{OUTGATE} --policy conf --state state up --json", settings or policy(), port, cores=cores)
        while "ready" not in self.output():
            time.sleep(0.01)
        self.api = json.loads(self.output().splitlines()[0])["api"]["socket"]
        self.command = f"{OUTGATE} --policy {self.folder}/conf --state {self.folder}/state"
        run(f"{self.command} sandbox open --id load --address 127.0.0.1")


def start_from(binary: str, start: Callable[[], Server]) -> Server:
    """Starts another build of Outgate."""
    global OUTGATE
    usual, OUTGATE = OUTGATE, binary
    try:
        return start()
    finally:
        OUTGATE = usual


def outgate_with_packages() -> Server:
    server = Outgate()
    run(f"{server.command} pkg stage")
    return server
