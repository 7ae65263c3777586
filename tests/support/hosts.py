"""Hosts made of network, process and mount namespaces. They are linked to each other and have no route out."""

import contextlib
import ctypes
import os
import subprocess

import psutil

from support.faults import wait_until_gone
from support.servers import wait_until

CLONE_NEWNET = 0x40000000


class Host:
    def __init__(self, address, first_process, env):
        self.address, self.pid = address, first_process.pid
        self._env = env | {"TEST_HOST_ADDRESS": address}

    def run(self, *command):
        done = subprocess.run(self._enter(command), env=self._env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *command):
        """It ends with the host at the latest."""
        return subprocess.Popen(self._enter(command), env=self._env, stdin=subprocess.DEVNULL)

    def processes(self, word=""):
        """Those with `word` in their command line, the host's first aside."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_here = process.pid != self.pid and _pid_space(process.pid) == _pid_space(self.pid)
                if is_here and (line := " ".join(process.cmdline())) and word in line:
                    found.append(process)
        return found

    @contextlib.contextmanager
    def network(self):
        """Within it, this thread opens its sockets on the host."""
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self.pid}/ns/net") as hosts:
            _join_network(hosts)
            try:
                yield
            finally:
                _join_network(own)

    def _enter(self, command):
        return ["nsenter", "--target", str(self.pid), "--net", "--pid", "--mount", *map(str, command)]


@contextlib.contextmanager
def two_hosts(env):
    with _host("10.77.0.1", env) as first, _host("10.77.0.2", env) as second:
        ends = [["name", "eth0", "netns", str(host.pid)] for host in (first, second)]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in (first, second):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                host.run("ip", "link", "set", device, "up")
        yield first, second


@contextlib.contextmanager
def _host(address, env):
    """When its first process ends, the kernel ends the others and removes the namespaces."""
    command = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as holder:  # cat ends with the test's process too
        (first,) = wait_until(psutil.Process(holder.pid).children, what="a host, which takes root")
        wait_until(lambda: first.name() == "cat")
        yield Host(address, first, env)
    wait_until_gone(first.pid)


def _pid_space(pid):
    return os.readlink(f"/proc/{pid}/ns/pid")


def _join_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
