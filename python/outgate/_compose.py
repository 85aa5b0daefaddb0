"""Rewrites a Compose project so that its services share one network namespace, which has only loopback."""

from collections.abc import Mapping

from .errors import OutgateError
from .types import Json

SETTINGS_FOLDER = "/run/outgate"
# Docker refuses these for a container that joins another's namespace, or that has no network.
_NETWORK_KEYS = ["dns", "dns_opt", "dns_search", "expose", "external_links", "extra_hosts", "links", "mac_address", "networks", "ports"]


def isolate(project: Json, main: str, variables: Mapping[str, str]) -> list[str]:
    """Changes the output of `docker compose config` in place, and returns the services that share the namespace.

    A service that has no network of its own accord is left as it is, unless it is the main one.
    """
    services: dict[str, Json] = project["services"]
    shared = [name for name in services if name == main or _networks_of(services, name) != {"none"}]
    if apart := [name for name in shared if _networks_of(services, name) != _networks_of(services, main)]:
        raise OutgateError(
            f"the services {main} and {apart[0]} are on different networks, and under Outgate they would share one; "
            "put them on the same network, or run this task without Outgate"
        )
    # The others wait for it, so it must wait for none of them.
    owner = next((name for name in [main, *shared] if not _waits_for_any(services, name, shared)), main)
    hosts = [host for name in shared for host in _host_entries(name, services[name])]
    for name in shared:
        service = services[name]
        for key in _NETWORK_KEYS + ([] if name == owner else ["hostname", "domainname"]):
            service.pop(key, None)
        if name == owner:
            service.update(network_mode="none", dns=["127.0.0.1"], extra_hosts=list(dict.fromkeys(hosts)))
        else:
            service["network_mode"] = f"service:{owner}"
        escaped = {key: value.replace("$", "$$") for key, value in variables.items()}
        service["environment"] = escaped | service.get("environment", {})
        # A volume can be copied into even if the rest is read-only.
        service.setdefault("volumes", []).append({"type": "volume", "target": SETTINGS_FOLDER})
    project.pop("networks", None)
    return shared


def _networks_of(services: Mapping[str, Json], name: str) -> set[str]:
    mode: str = services[name].get("network_mode", "")
    if mode.startswith("service:"):
        return _networks_of(services, mode.removeprefix("service:"))
    return {mode} if mode else set(services[name].get("networks") or ["default"])


def _waits_for_any(services: Mapping[str, Json], name: str, shared: list[str]) -> bool:
    """Whether the service starts after another of `shared`, or is one that others wait to see end."""
    conditions = [other.get("depends_on", {}).get(name, {}).get("condition") for other in services.values()]
    return "service_completed_successfully" in conditions or any(other in shared for other in services[name].get("depends_on", {}))


def _host_entries(name: str, service: Json) -> list[str]:
    """Each name by which the service was known, leading to loopback, and the entries that it had itself."""
    aliases = [alias for network in (service.get("networks") or {}).values() for alias in (network or {}).get("aliases", [])]
    names = [name, service.get("hostname"), service.get("container_name"), *aliases]
    return [f"{known}:127.0.0.1" for known in names if known] + list(service.get("extra_hosts", []))
