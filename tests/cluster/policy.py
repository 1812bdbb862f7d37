"""Judges a NetworkPolicy as a network plugin would, since the throwaway cluster has none that does."""

from ipaddress import ip_address

LISTENING = "0A"


def admits(policy, source, target, port):
    """Whether the pod `source` may connect to a port of the pod `target`, which is in the policy's namespace."""

    def matches(selector, labels):
        assert selector.keys() <= {"matchLabels"}
        return selector.get("matchLabels", {}).items() <= labels.items()

    def is_source(peer):
        assert peer.keys() <= {"namespaceSelector", "podSelector"}
        own = {"matchLabels": {"kubernetes.io/metadata.name": policy["metadata"]["namespace"]}}
        namespace = {"kubernetes.io/metadata.name": source["metadata"]["namespace"]}
        labels = source["metadata"].get("labels", {})
        return matches(peer.get("namespaceSelector", own), namespace) and matches(peer.get("podSelector", {}), labels)

    return not matches(policy["spec"]["podSelector"], target["metadata"]["labels"]) or any(
        port in [each["port"] for each in rule["ports"]] and ("from" not in rule or any(map(is_source, rule["from"])))
        for rule in policy["spec"]["ingress"]
    )


def sockets(stage, name):
    """The ports on which a pod listens to the network, and the (address, port) of each recent call to one."""

    def parsed(text):
        address, port = text.split(":")
        return ip_address(bytes.fromhex(address)[::-1]), int(port, 16)

    rows = [line.split() for line in stage.kubectl("exec", name, "--", "cat", "/proc/net/tcp").splitlines()[1:]]
    found = [(*parsed(local), parsed(remote)[0], state) for _, local, remote, state, *_ in rows]
    ports = {port for address, port, _, state in found if state == LISTENING and not address.is_loopback}
    return ports, {(str(remote), port) for _, port, remote, state in found if state != LISTENING and port in ports}
