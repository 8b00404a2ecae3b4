"""Run a command with loopback as its only network.

    python tests/sealed.py [--if-possible] COMMAND...

Ray asks cloud metadata addresses who it is as it starts, and Ray and Mooncake listen on every interface with no
password. So the tests and benchmarks start them only in here. It needs Linux, and root or user namespaces.
The command also gets mounts of its own, so that a test can fill a small disk and leave nothing mounted.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

MARK = "TAILRACE_SEALED"
_SET_FLAGS, _UP = 0x8914, 1


def outside(command, optional):
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if shutil.which("unshare") and not subprocess.run([*unshare, "true"], stderr=subprocess.DEVNULL).returncode:
        os.execvp("unshare", [*unshare, sys.executable, __file__, "--inside", *command])
    if not optional:
        sys.exit("This user cannot make network and mount namespaces.")
    os.execvp(command[0], command)


def inside(command):
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SET_FLAGS, struct.pack("16sh22x", b"lo", _UP))
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # so that Ray asks nobody
        environment = {
            "HF_HOME": str(Path.home() / ".cache/huggingface"),
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # or each start compiles, and vLLM inspects the model
            **os.environ,
            MARK: "1",
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "UCX_MODULES": "^ib,rdmacm",  # with two copies of libibverbs loaded, NIXL crashes as its process exits
        }
        sys.exit(subprocess.run(command, env=environment).returncode)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--inside", *command]:
            inside(command)
        case ["--if-possible", *command] if command:
            outside(command, optional=True)
        case [_, *_] as command:
            outside(command, optional=False)
        case _:
            sys.exit(__doc__)
