"""The endpoint's socket, claimed long before it is served so that a busy port is known at once."""

import errno
import socket

from mixfleet.common.errors import InputError


def claim(host: str, port: int) -> socket.socket:
    """Bind a socket, which refuses connections until `listen`."""
    try:
        # IPv4 where the name has both kinds of address.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0]
        )
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot resolve the host '{host}': {error}.") from None
    claimed = socket.socket(family, kind, protocol)
    try:
        try:
            claimed.bind(address)
        except OSError:
            # A previous run's closed connections may linger. This is the second choice because it
            # lets another server bind the port too, until one of the two listens.
            claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            claimed.bind(address)
    except OSError as error:
        claimed.close()
        raise _unusable(host, port, error) from None
    return claimed


def listen(claimed: socket.socket) -> None:
    claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # for the next run's sake
    try:
        claimed.listen()
    except OSError as error:
        host, port = claimed.getsockname()[:2]
        raise _unusable(host, port, error) from None


def url_of(claimed: socket.socket) -> str:
    host, port = claimed.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _unusable(host: str, port: int, error: OSError) -> InputError:
    remedy = " Choose another with --port." if error.errno == errno.EADDRINUSE else ""
    return InputError(f"Cannot use port {port} on {host}: {error.strerror}.{remedy}")
