import inspect
import io
import re
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest
from outgate import ApiError, AsyncClient, Client, OutgateError, UnreachableError

PAGE = "http://a.docs.test/"


class Awaited:
    """An `AsyncClient` behind ordinary methods, so that one test covers both clients."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def __getattr__(self, name):
        method = getattr(self.client, name)
        if name == "sandbox":
            return lambda **options: self.portal.wrap_async_context_manager(method(**options))
        if name == "events":
            return lambda *words, **options: self.iterate(method(*words, **options))
        return lambda *words, **options: self.portal.call(lambda: method(*words, **options))

    def iterate(self, events):
        while event := self.portal.call(lambda: anext(events, None)):
            yield event


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with anyio.from_thread.start_blocking_portal() as portal:
        yield Client if request.param == "sync" else lambda *words, **options: Awaited(portal, AsyncClient(*words, **options))


def test_a_sandbox_from_opening_to_replay(up, connect):
    client = connect()
    with client.sandbox(id="a.1", allow=["a.docs.test"], labels={"run": "a&b=c"}, record=True) as opened:
        client.mark("a.1", "read")
        assert up.get(opened, PAGE).text == "hello"
        assert client.stop(id="a.1")[0]["stopped"] and up.get(opened, PAGE).is_error
        client.resume(labels={"run": "a&b=c"})
        client.switch("a.1", "default", allow=[{"host": "b.docs.test"}])
        assert up.get(opened, PAGE).status_code == 403
    receipt = client.receipt("a.1")
    assert receipt == client.close("a.1") and receipt.signed == (up.folder / "state/receipts/a.1.json").read_bytes()
    assert receipt.counts["denials"] == 2 and receipt.tripwires == {}
    assert client.summary({"run": "a&b=c"}) == [{"key": "a.docs.test", "allowed": 1, "refused": 2, "failed": 0, "sandboxes": 1}]
    assert client.verify("a.1")["ok"] and client.show("a.1")["status"] == "closed"
    assert client.why("a.1")["refusals"][-1]["reason"] == "host-not-allowed"
    bundle = io.BytesIO()
    client.export("a.1", bundle)
    assert b"hello" in bundle.getvalue()
    assert up.get(client.open(replay="a.1", allow=["a.docs.test"]), PAGE).text == "hello"
    assert [len(client.sandboxes(status="open")), len(client.sandboxes({"run": "other"}))] == [1, 0]


def test_approvals(up, connect):
    client = connect()
    opened = client.open(profile="held", ttl=600, labels={"epoch": 1})
    up.get(opened, PAGE)
    (asked,) = client.approvals(opened["id"])
    assert client.approve(asked["id"], uses=5)["uses"] == 5 and up.get(opened, PAGE).text == "hello"
    assert client.revoke(asked["id"], "enough")["status"] == "revoked"
    up.get(client.open(profile="held"), PAGE)
    assert client.deny(client.approvals(all=True)[-1]["id"])["status"] == "denied"
    assert client.break_glass(opened["id"], reason="test", ttl="1m", host="b.docs.test")["kind"] == "break-glass"
    assert client.reload()["instance"] == "default" and client.authority().startswith("-----BEGIN")


def test_followed_events_go_on_after_a_restart_with_none_lost_or_repeated(up, connect):
    client = connect()
    opened = client.open(allow=["a.docs.test"])
    following = client.events(follow=True)
    seen = [next(following)]
    up.get(opened, PAGE)
    up.stop()
    restart = threading.Thread(target=lambda: (up.start(), connect().close(opened["id"]), finished.wait(60)))
    finished = threading.Event()
    restart.start()
    while seen[-1].data["event"] != "sandbox.close":
        seen.append(next(following))
    whole = list(client.events())
    assert seen == whole[: len(seen)] and list(client.events(after=seen[1].id)) == whole[2:]
    finished.set()


def test_errors_name_their_cause(up, connect):
    with pytest.raises(ApiError, match="fetch.may_allow") as refused:
        connect().open(allow=["other.test"])
    assert refused.value.status == 400
    for call in [lambda client: client.export("gone", io.BytesIO()), lambda client: client.show(".."), lambda client: client.show("a/b")]:
        with pytest.raises(ApiError):
            call(connect())
    with pytest.raises(TypeError, match="list"):
        connect().open(allow="a.docs.test")
    with pytest.raises(UnreachableError, match="outgate up"):
        list(connect(up.folder / "none.sock").events(follow=True))
    with pytest.raises(OutgateError, match="https"):
        connect("http://127.0.0.1:1")


def test_a_port_takes_a_token_and_a_trusted_certificate(up, connect):
    url, roots = f"https://{up.ready['api']['listen']}", up.folder / "api.pem"
    assert connect(url, token=up.TOKEN + "\n", ca_file=roots).sandboxes() == []
    with pytest.raises(ApiError) as refused:
        connect(url, token="wrong", ca_file=roots).sandboxes()
    assert refused.value.status == 401
    with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(url, token=up.TOKEN).sandboxes()


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {name: inspect.signature(method).parameters for name, method in vars(kind).items() if not name.startswith("_")}

    assert methods(Client) == methods(AsyncClient)


def test_the_manuals_example(up):
    example = re.search("```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.DOTALL)[1]
    ran = subprocess.run([sys.executable, "-B", "-c", example], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert ran.stdout.startswith("0 denials"), ran.stderr
