"""Test networks: isolated hosts in network namespaces, and a recording HTTP proxy."""

import ctypes
import os
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from socketserver import BaseRequestHandler, TCPServer

import pytest

from fedunlearn.core.process_settings import override_environment

HUB_ADDRESS, CLONE_NEWNET = "10.77.0.1", 0x40000000
IP_PROGRAM = shutil.which("ip") or shutil.which("ip", path="/usr/sbin")


@cache
def has_namespaces():
    if not (IP_PROGRAM and shutil.which("unshare") and shutil.which("nsenter")):
        return False
    script = f"{IP_PROGRAM} link add type veth && {IP_PROGRAM} link add type bridge"
    return not subprocess.run(
        ["unshare", "--net", "sh", "-c", script], capture_output=True
    ).returncode


needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="needs root and iproute2")


class StarNetwork:
    def __init__(self):
        self.namespace_processes, self.addresses = {}, {}

    def get_command_prefix(self, name):
        """Return the arguments that run a command on the host `name`."""
        return ["nsenter", f"--net=/proc/{self.namespace_processes[name].pid}/ns/net"]

    @contextmanager
    def disconnect_host(self, name):
        _run_ip(f"link set {name} nomaster")
        try:
            yield
        finally:
            _run_ip(f"link set {name} master switch")


@contextmanager
def create_star_network(names):
    """Create one host per name. During the block, this thread and its children are on the hub."""
    network = StarNetwork()
    with ExitStack() as stack:
        original_namespace = stack.enter_context(Path("/proc/thread-self/ns/net").open("rb"))
        _call_libc("unshare", CLONE_NEWNET)
        stack.callback(_call_libc, "setns", original_namespace.fileno(), CLONE_NEWNET)
        stack.enter_context(override_environment({"no_proxy": "*", "NO_PROXY": "*"}))
        _run_ip("link set lo up", "link add switch type bridge", "link set switch up")
        _run_ip(f"address add {HUB_ADDRESS}/24 dev switch")
        for host_number, name in enumerate(names, 2):
            # This process keeps the namespace alive until its stdin is closed.
            process = network.namespace_processes[name] = subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo; cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(process).stdout.readline()
            address = network.addresses[name] = f"10.77.0.{host_number}"
            _run_ip(f"link add {name} type veth peer name eth0 netns {process.pid}")
            _run_ip(f"link set {name} master switch up")
            commands = "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"
            _run_ip(*commands, prefix=network.get_command_prefix(name))
        yield network


@contextmanager
def record_proxy_requests(monkeypatch):
    """Set an HTTP proxy on loopback that forwards nothing, and yield the requests it receives."""
    requests = []

    class RecordingHandler(BaseRequestHandler):
        def handle(self):
            requests.append(self.request.recv(200))

    with TCPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "intranet")
        try:
            yield requests
        finally:
            server.shutdown()


def _run_ip(*commands, prefix=()):
    subprocess.run(
        [*prefix, IP_PROGRAM, "-batch", "-"], input="\n".join(commands), text=True, check=True
    )


def _call_libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(os.strerror(ctypes.get_errno()))
