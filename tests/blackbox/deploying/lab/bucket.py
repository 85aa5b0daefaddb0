"""A real S3 server on the node, which trusts the cluster's service account tokens and has a bucket with Object Lock."""

import http.server
import json
import os
import re
import threading
from pathlib import Path

from cluster import NODE, get
from host import daemon, succeeds
from machines import eventually, run

AUDIENCE = "buckets.test"
ENDPOINT = f"http://{NODE}:9000"
AWS = f"/opt/outgate-test-tools/s3/bin/aws --endpoint-url {ENDPOINT}"


class Discovery(http.server.BaseHTTPRequestHandler):
    """Publishes the cluster's keys with no login, as a cloud does for its clusters."""

    def do_GET(self):
        configuration = get("/.well-known/openid-configuration") | {"jwks_uri": "http://127.0.0.1:9001/keys"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(get("/openid/v1/jwks") if self.path == "/keys" else configuration).encode())


def start_bucket():
    """Returns the policy's tables for the destination `archive`."""
    threading.Thread(target=http.server.HTTPServer(("127.0.0.1", 9001), Discovery).serve_forever, daemon=True).start()
    os.environ.update(
        MINIO_ROOT_USER="administrator",
        MINIO_ROOT_PASSWORD="made-up-for-the-lab",
        MINIO_IDENTITY_OPENID_CONFIG_URL="http://127.0.0.1:9001/.well-known/openid-configuration",
        MINIO_IDENTITY_OPENID_CLIENT_ID=AUDIENCE,
        MINIO_IDENTITY_OPENID_ROLE_POLICY="writeonly",
        MINIO_BROWSER="off",
        MINIO_UPDATE="off",
        AWS_ACCESS_KEY_ID="administrator",
        AWS_SECRET_ACCESS_KEY="made-up-for-the-lab",
        AWS_REGION="us-east-1",
    )
    daemon(f"minio server --address {NODE}:9000 buckets")
    role = eventually("the role", lambda: re.search(r"arn:minio:iam:\S+", Path("minio.log").read_text()))[0]
    eventually("the bucket", lambda: succeeds(f"{AWS} s3api create-bucket --bucket kept --object-lock-enabled-for-bucket"))
    lock = "ObjectLockEnabled=Enabled,Rule={DefaultRetention={Mode=COMPLIANCE,Days=1}}"
    run(f"{AWS} s3api put-object-lock-configuration --bucket kept --object-lock-configuration '{lock}'")
    return f"""
[credentials.identity]
from_file = "/etc/outgate-identity/token"

[artifacts.destinations.archive]
endpoint = "{ENDPOINT}"
bucket = "kept"
web_identity_token = "identity"
role_arn = "{role}"
"""


def locked_objects():
    """The size of each object that is under retention, by the last part of its key."""
    listed = json.loads(run(f"{AWS} s3api list-objects-v2 --bucket kept").stdout or "{}").get("Contents", [])
    locked = [one for one in listed if succeeds(f"{AWS} s3api get-object-retention --bucket kept --key {one['Key']}")]
    return {one["Key"].split("/")[-1]: one["Size"] for one in locked}
