"""The guard is tried on a server of the test's own, at a loopback address that it does not allow."""

import socket
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has 127.0.0.2 without being told")
def test_neither_a_test_nor_its_child_reaches_another_address(guarded_sockets):
    with socket.create_server(("127.0.0.2", 0)) as server:
        address = server.getsockname()
        with pytest.raises(AssertionError, match="about to go"):
            socket.create_connection(address)
        with socket.socket() as client, pytest.raises(AssertionError, match="about to go"):
            client.connect(address)
        program = f"import socket; socket.socket().connect({address})"
        assert b"about to go" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert guarded_sockets.read_text().split() == ["127.0.0.2"] * 3
    guarded_sockets.unlink()
