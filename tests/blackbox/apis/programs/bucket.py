"""Uses a real S3 server with boto3, holding only placeholders."""

import io
import os

import boto3
from botocore.exceptions import ClientError

assert os.environ["AWS_SECRET_ACCESS_KEY"] == "outgate-placeholder"
s3 = boto3.client("s3", endpoint_url="http://s3.test", region_name="us-east-1")
s3.create_bucket(Bucket="work")
large = os.urandom(9 << 20)
for key, data in [("a b+é:(1).txt", b"small"), ("parts/large", large), ("empty", b"")]:
    s3.upload_fileobj(io.BytesIO(data), "work", key, ExtraArgs={"Metadata": {"note": "two  spaces"}})
    back = io.BytesIO()
    s3.download_fileobj("work", key, back)
    assert back.getvalue() == data, key
assert s3.list_objects_v2(Bucket="work", Prefix="a b+")["KeyCount"] == 1

own = boto3.client("s3", endpoint_url="http://s3.test", region_name="us-east-1", aws_access_key_id="mine", aws_secret_access_key="a")
for client, bucket in [(s3, "other"), (own, "work")]:
    try:
        client.list_objects_v2(Bucket=bucket)
    except ClientError as error:
        print(error.response["Error"]["Code"])
