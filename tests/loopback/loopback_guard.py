"""Stops Python's sockets from looking up or reaching any host but this one, before anything is sent.

Native code that opens sockets of its own, such as Ray's, is not stopped.
"""

import os
import socket

VARIABLE = "LOOPBACK_GUARD_LOG"  # The guard is on while this names a file.
HOSTS = (None, "", "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1")


def install(patch):
    """Guard the sockets through `patch`, a `setattr`. A client may swallow the error, so it is logged too."""

    def check(host):
        log = os.environ.get(VARIABLE)
        if log and (host.decode() if isinstance(host, bytes) else host) not in HOSTS:
            with open(log, "a") as file:
                print(host, file=file)
            raise AssertionError(f"a request was about to go to {host}")

    def guard_look_up(look_up):
        return lambda host, *arguments, **keywords: check(host) or look_up(host, *arguments, **keywords)

    def guard_method(method):  # asyncio connects to a numeric address without looking it up
        def guarded(self, *arguments):
            if self.family in (socket.AF_INET, socket.AF_INET6):
                check(arguments[-1][0])
            return method(self, *arguments)

        return guarded

    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        patch(socket, name, guard_look_up(getattr(socket, name)))
    for name in ("connect", "connect_ex", "sendto"):
        patch(socket.socket, name, guard_method(getattr(socket.socket, name)))
