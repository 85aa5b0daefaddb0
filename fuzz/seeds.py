"""Writes valid inputs for one parser to a folder, for the fuzzer to start from."""

import base64
import gzip
import hashlib
import io
import json
import ssl
import sys
import tarfile
import zipfile
from pathlib import Path

HEX, SRI = "ab" * 32, "sha512-" + base64.b64encode(bytes(64)).decode()
LOCKFILES = [
    f"Cargo.lock\nversion = 4\n[[package]]\nname = 'a'\nversion = '1.0.0'\nsource = 'sparse+https://cargo.test/'\nchecksum = '{HEX}'\n",
    f"requirements.txt\n-i https://python.test/\n# note\na[b]==1.0 ; os_name == 'posix' \\\n --hash=sha256:{HEX}\nc @ https://f.test/c.whl\n-r x",
    f"uv.lock\nversion = 1\n[[package]]\nname = 'a'\nversion = '1'\nsource = {{ registry = 'https://python.test/' }}\n"
    f"wheels = [{{ url = 'https://python.test/a-1-py3-none-any.whl', hash = 'sha256:{HEX}' }}]\n",
    f"poetry.lock\n[[package]]\nname = 'a'\nversion = '1'\nfiles = [{{ file = 'a-1.tar.gz', hash = 'sha256:{HEX}' }}]\n[metadata]\nlock-version = '2.1'\n",
    f"pylock.toml\nlock-version = '1.0'\n[[packages]]\nname = 'a'\nversion = '1'\nsdist = {{ url = 'https://f.test/a-1.tar.gz', hashes = {{ sha256 = '{HEX}' }} }}\n",
    "package-lock.json\n"
    + json.dumps({"lockfileVersion": 3, "packages": {"node_modules/@s/a": {"version": "1.0.0", "resolved": "https://npm.test/@s/a/-/a-1.0.0.tgz", "integrity": SRI}}}),
    "package-lock.json\n" + json.dumps({"lockfileVersion": 1, "dependencies": {"a": {"version": "npm:b@1.0.0", "integrity": SRI, "dependencies": {}}}}),
    f"pnpm-lock.yaml\nlockfileVersion: '9.0'\npackages:\n  '@s/a@1.0.0(b@2.0.0)':\n    resolution: {{integrity: {SRI}}}\n",
    f'yarn.lock\n# yarn lockfile v1\n"@s/a@^1", "b@npm:c@1":\n  version "1.0.0"\n  resolved "https://npm.test/@s/a/-/a-1.0.0.tgz#{HEX[:40]}"\n  integrity {SRI}\n',
    f'yarn.lock\n__metadata:\n  version: 8\n"a@npm:^1":\n  version: 1.0.0\n  resolution: "a@npm:1.0.0"\n  checksum: 10c0/{HEX * 2}\n',
    f"go.sum\ngo.test/A/v2 v2.0.0/go.mod h1:{base64.b64encode(bytes(32)).decode()}\n",
    f"outgate-pins.toml\nversion = 1\n[[package]]\necosystem = 'pypi'\nname = 'a'\nversion = '1'\nhashes = ['sha256:{HEX}']\n",
]


def hello(name: str | None, newest: ssl.TLSVersion) -> bytes:
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname, context.maximum_version = False, newest
    try:
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        pass
    return outgoing.read()


def packets(*lines: str) -> bytes:
    return "".join(f"{len(line) + 4:04x}{line}" for line in lines).encode() + b"0000PACK"


def chain() -> bytes:
    lines, prev = "", "0" * 64
    for seq in [1, 2]:
        texts = {"time": "2030-01-01T00:00:00.000000Z", "broker": "fetch-broker", "sandbox": "box", "outcome": "allow"}
        texts |= dict.fromkeys(["profile", "policy", "request", "event", "reason", "target"], "https://me@a.test/?ghp_" + HEX)
        line = json.dumps({"v": 1, "seq": seq, "prev": prev, "bytes_out": 1, "bytes_in": 2, "detail": {"a": [1]}} | texts)
        lines, prev = lines + line + "\n", hashlib.sha256(line.encode()).hexdigest()
    return lines.encode()


def signed(kind: str) -> bytes:
    contents = {"v": 1, "seq": 1, "time": "", "sandbox": "box", "sealed": True, "heads": {"fetch-broker": {"seq": 1, "hash": HEX}}}
    return json.dumps({kind: contents, "signature": HEX * 2}).encode() + b"\n"


def secrets() -> list[bytes]:
    token = "ghp_" + "a1B2c3D4e5" * 4
    texts = [
        f"DB_PASSWORD={HEX}\nhttps://me:{HEX}@a.test machine a.test login me password {HEX}",
        f'{{"Authorization": "Bearer {token}", "q": "%67\\u0068&#112;_\x1b[1m</w:t></w:r><w:r><w:t>{token[4:]}"}}',
        f"-----BEGIN PRIVATE KEY-----\n{HEX}\n{HEX}\n-----END PRIVATE KEY-----\n",
    ]
    plain = [text.encode() for text in texts]
    packed = gzip.compress(token.encode())
    return [*plain, *map(base64.encodebytes, [*plain, packed]), packed, token.encode("utf-16"), token.encode().hex(" ").encode()]


def archives() -> list[bytes]:
    members = {"package/package.json": b'{"scripts": {"install": "a"}}', "a-1/Cargo.toml": b"[package]\nbuild = 'b.rs'", "a.pth": b"import a"}
    tarred, zipped = io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=tarred, mode="w") as tar, zipfile.ZipFile(zipped, "w") as wheel:
        for name, contents in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
            wheel.writestr(name, contents)
    plain = tarred.getvalue()[:3584]
    deb = b"!<arch>\n" + b"debian-binary".ljust(48) + b"4".ljust(10) + b"`\n2.0\n" + b"control.tar".ljust(48) + b"3584".ljust(10) + b"`\n" + plain
    return [plain, gzip.compress(plain), zipped.getvalue(), deb]


def http2_request() -> bytes:
    block = b"\x82\x87\x44\x06/a?b>c\x41\x06a.test"
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\1\0\0\0\0" + bytes([0, 0, len(block), 1, 5, 0, 0, 0, 1]) + block


SEEDS = {
    "targets": [b"PUT /a?b>c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\nPUT / HTTP/1.1\r\nContent-Length: 1\r\n\r\na", http2_request()],
    "websocket": [b"\x01\x83abcdefg\x89\x01a\x80\x7e\0\x15kq7/Zw9+real-secret=1"],
    "packages": [
        *archives(),
        f"Date: Sat, 01 Jan 2030 00:00:00 UTC\nVersion: 12.1\nSHA256:\n {HEX} 1 main/binary-all/Packages.xz\n".encode(),
        f"Package: a\nSource: b (1)\nVersion: 1\nFilename: pool/main/a/a_1_all.deb\nSHA256: {HEX}\n\n".encode(),
    ],
    "artifact": [*archives(), *secrets()],
    "policy": [
        *(path.read_bytes() for path in sorted(Path(__file__).parent.with_name("examples").rglob("*.toml"))),
        b"[[rules]]\nid = 'a'\nregex = 'a(b+)'\nkeywords = ['a']\nsecretGroup = 1\n[rules.allowlist]\nregexes = ['c']\n",
    ],
    "hello": [hello("a.test", ssl.TLSVersion.TLSv1_3), hello(None, ssl.TLSVersion.TLSv1_2)],
    "socks": [b"\5\1\0\3\6a.test\1\xbb", b"\5\1\0\1\x7f\0\0\1\0\x50", b"\5\1\0\4" + bytes(15) + b"\1\0\x50"],
    "git": [packets(f"shallow {HEX}", f"{'0' * 64} {HEX} refs/heads/a\0 report-status side-band-64k", f"{HEX} {'0' * 64} refs/tags/b\n")],
    "chunks": [b"3;chunk-signature=ab\r\nabc\r\n0\r\nx-amz-checksum-crc32: NSRBwg==\r\n\r\n"],
    "apis": [
        b'{"model":"a","stream":true,"tools":[{"type":"web_search"},{"type":"function"}],"input":[{"image_url":"data:"}]}',
        b'[{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a"}},{"id":2,"result":{"tools":[{"name":"b"}]}}]',
        b'query Q($a: [Int] = [1]) { a } mutation M { x: a(b: """c""") ...F } fragment F on M { ... { a } }',
        b'event: a\r\ndata: {"type":"message_delta","usage":{"input_tokens":1,"output_tokens":2},"a":["\\""]}\r\n\r\n',
    ],
    "lockfile": [text.encode() for text in LOCKFILES],
    "secrets": secrets(),
    "trace": [chain(), *map(signed, ["checkpoint", "receipt", "bundle"])],
}

for number, seed in enumerate(SEEDS[sys.argv[1]]):
    Path(sys.argv[2], f"seed-{number}").write_bytes(seed)
