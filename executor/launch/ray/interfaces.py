"""Which of this machine's network interfaces carries a host's tensors."""

import socket
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from mixfleet.common.errors import InputError
from mixfleet.executor.launch.ray.matching import resolve
from mixfleet.hardware_profiles.fleet import Host


@dataclass(frozen=True)
class Interface:
    name: str
    address: str


def choose_interface(host: Host, node_address: str) -> Interface:
    """Pick the interface that the fleet file names, or else has the host's address, or Ray's."""
    present = [
        Interface(name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
    ]
    # Many systems resolve their own name to loopback, where no other host would find them.
    own = (
        {ip for ip in resolve(host.address) if not ip_address(ip).is_loopback}
        if host.address
        else ()
    )
    ranked = sorted(present, key=lambda one: (one.address not in own, one.address != node_address))
    for one in ranked:
        if one.name == host.interface if host.interface else one.address in {*own, node_address}:
            return one
    wanted = (
        f"interface {host.interface} with an IPv4 address"
        if host.interface
        else f"interface with the address {node_address}"
    )
    found = ", ".join(f"{one.name} ({one.address})" for one in present)
    raise InputError(f"There is no {wanted}. Set 'interface' in the fleet file to one of: {found}.")
