"""Stands in for a network plugin's controller, since neither Debian nor conda-forge has one.

It turns the cluster's NetworkPolicies into nftables rules on the node, a moment after each change. It knows
selectors by labels and ports by number, which is all that the chart uses.
"""

import threading
import time

from cluster import get
from machines import run

ENTRY = "ct state established,related accept; meta l4proto ipv6-icmp accept"


class NetworkPolicies:
    def __init__(self):
        self.is_enforcing = True
        # Many plugins let a pod reach its own node, whatever the policies say.
        self.protects_node = True
        threading.Thread(target=self.follow, daemon=True).start()

    def follow(self):
        installed = None
        while True:
            rules = self.rules()
            if rules != installed:
                run("nft -f -", input=f"table inet policies\ndelete table inet policies\ntable inet policies {{\n{rules}\n}}")
                installed = rules
            time.sleep(0.2)

    def rules(self):
        if not self.is_enforcing:
            return ""
        self.namespaces = {one["metadata"]["name"]: one for one in get("/api/v1/namespaces")["items"]}
        self.pods = [pod for pod in get("/api/v1/pods")["items"] if pod["status"]["phase"] in ("Pending", "Running")]
        self.policies = get("/apis/networking.k8s.io/v1/networkpolicies")["items"]
        egress = self.chain("Egress", "to", "saddr", "daddr")
        chains = [("forward", egress), ("forward", self.chain("Ingress", "from", "daddr", "saddr"))]
        chains += [("input", egress)] * self.protects_node
        return "\n".join(
            f"chain c{number} {{\ntype filter hook {hook} priority 0; {ENTRY}\n{rules}\n}}"
            for number, (hook, rules) in enumerate(chains)
        )

    def chain(self, direction, peers_key, own_side, peer_side):
        accepted, dropped = [], []
        for policy in (one for one in self.policies if direction in one["spec"]["policyTypes"]):
            namespace = policy["metadata"]["namespace"]
            for family, own in self.addresses({"podSelector": policy["spec"]["podSelector"]}, namespace):
                dropped.append(f"{family} {own_side} {own} drop")
                accepted += [
                    f"{family} {own_side} {own} {family} {peer_side} {other} "
                    f"{port['protocol'].lower()} dport {port['port']} accept"
                    for rule in policy["spec"].get(direction.lower(), [])
                    for peer in rule[peers_key]
                    for its_family, other in self.addresses(peer, namespace)
                    if its_family == family
                    for port in rule["ports"]
                ]
        return "\n".join(accepted + dropped)

    def addresses(self, peer, own_namespace):
        for pod in self.pods:
            name = pod["metadata"]["namespace"]
            selector = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": own_namespace}})
            if matches(selector, self.namespaces[name]) and matches(peer.get("podSelector", {}), pod):
                for address in pod["status"].get("podIPs", []):
                    yield "ip6" if ":" in address["ip"] else "ip", address["ip"]


def matches(selector, one):
    return selector.get("matchLabels", {}).items() <= one["metadata"].get("labels", {}).items()
