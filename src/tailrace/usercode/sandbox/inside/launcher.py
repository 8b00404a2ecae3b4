"""The first Python in a sandbox. It takes on the limits, and then calls `main(send, receive)` of the session's script.

Standard input is a socket to the session. Each message on it follows its length, in four bytes.
"""

import marshal
import os
import resource
import site
import sys


def launch(user: int | None, limits: dict[str, int], path: list[str], script: bytes) -> None:
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, limit in limits.items():
        _, most = resource.getrlimit(getattr(resource, name))
        limit = limit if most == resource.RLIM_INFINITY else min(limit, most)
        resource.setrlimit(getattr(resource, name), (limit, limit))
    sys.path += path
    site.setquit()
    reader, writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")

    def send(message: bytes) -> None:
        writer.write(len(message).to_bytes(4) + message)
        writer.flush()

    def receive() -> bytes:
        header = reader.read(4)
        if not header:
            os._exit(0)
        return reader.read(int.from_bytes(header))

    namespace: dict = {"__name__": "sandbox"}  # type: ignore[type-arg]
    exec(marshal.loads(script), namespace)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    send(b"ready")
    namespace["main"](send, receive)
