import pytest
from outgate import OutgateError
from outgate._compose import isolate


def test_the_namespace_belongs_to_a_service_that_starts_first_and_stays():
    services = {
        "main": {"depends_on": {"migrate": {"condition": "service_completed_successfully"}}, "hostname": "box", "ports": [{"target": 80}]},
        "migrate": {},
        "db": {"networks": {"default": {"aliases": ["postgres"]}}},
        "sidecar": {"network_mode": "service:main", "environment": {"A": "own"}},
        "offline": {"network_mode": "none"},
    }
    assert isolate({"services": services}, "main", {"A": "$1"}) == ["main", "migrate", "db", "sidecar"]
    modes = {name: service["network_mode"] for name, service in services.items()}
    assert modes == {"main": "service:db", "migrate": "service:db", "db": "none", "sidecar": "service:db", "offline": "none"}
    assert {"postgres:127.0.0.1", "box:127.0.0.1", "main:127.0.0.1"} <= set(services["db"]["extra_hosts"])
    assert [services[name]["environment"]["A"] for name in ["main", "sidecar"]] == ["$$1", "own"]
    assert not {"ports", "hostname"} & set(services["main"]) and services["offline"] == {"network_mode": "none"}


@pytest.mark.parametrize("mode", ["host", "bridge", "container:other", "none"])
def test_no_mode_leaves_a_service_its_own_network(mode):
    services = {"main": {"network_mode": mode}}
    isolate({"services": services}, "main", {})
    assert services["main"]["network_mode"] == "none"


@pytest.mark.parametrize("other", [{"networks": {"default": None, "back": None}}, {"network_mode": "host"}])
def test_services_that_were_kept_apart_are_refused(other):
    with pytest.raises(OutgateError, match="main and other are on different networks"):
        isolate({"services": {"main": {}, "other": other}}, "main", {})
