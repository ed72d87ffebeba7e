import socket

import pytest

from mixfleet.api.http.port import claim, listen, url_of
from mixfleet.common.errors import InputError


def test_a_claimed_port_is_taken_but_closed_and_can_be_claimed_again_at_once():
    with claim("localhost", 0) as claimed:
        address = claimed.getsockname()
        assert url_of(claimed) == f"http://127.0.0.1:{address[1]}"
        with pytest.raises(InputError, match="already in use"):
            claim(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        listen(claimed)
        with socket.create_connection(address):
            claimed.accept()[0].close()  # the side that closes first lingers
    with claim(*address) as again:
        listen(again)
