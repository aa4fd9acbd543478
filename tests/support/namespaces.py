"""Several hosts on one machine: network namespaces joined by a switch, and by nothing else.

    with Network(2) as (near, far):
        child = crowd.start(far.run, function, *args)
        far.unplug()

The namespaces have no names and no route out. They go with the last descriptor or process in them.
"""

import atexit
import contextlib
import ctypes
import os
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

_NEW_MOUNTS, _NEW_HOSTNAME, _NEW_NETWORK = 0x20000, 0x4000000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


def _must(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount_over(target, path):
    """For this thread, and the threads and processes that it starts."""
    _must(_libc.unshare(_NEW_MOUNTS))
    _must(_libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None))
    _must(_libc.mount(path.encode(), target.encode(), None, _MS_BIND, None))


def name_loopback_privately():
    """torch's store looks loopback up in its IPv6 form. That must not ask a name server."""
    with contextlib.suppress(OSError):  # it takes root
        known = Path("/etc/hosts").read_text()
        if "::ffff:127.0.0.1" not in known:
            with tempfile.NamedTemporaryFile("w", delete=False) as names:
                names.write(f"{known}\n::ffff:127.0.0.1 mapped-loopback\n::1 ip6-loopback\n")
            # Not sooner: nothing can be mounted over a file that has been deleted.
            atexit.register(_remove_if_owner, names.name, os.getpid())
            _mount_over("/etc/hosts", names.name)


def _remove_if_owner(path, pid):
    if os.getpid() == pid:
        os.remove(path)


def silent_name_server(hosts, folder):
    """Move this thread for good to a network of loopback alone, where only `hosts` has names.

    Returns the name server's socket, which receives every other look-up and answers none.
    """
    _must(_libc.unshare(_NEW_NETWORK))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
    settings = folder / "resolv.conf"
    settings.write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    _mount_over("/etc/resolv.conf", str(settings))
    _mount_over("/etc/hosts", str(hosts))
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 53))
    return server


def _on_spare_thread(function):
    """A network namespace belongs to a thread, so the test's own stays where it is."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class _Namespace:
    def __init__(self, cleanup):
        def make():
            _must(_libc.unshare(_NEW_NETWORK))
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        self.descriptor = _on_spare_thread(make)
        cleanup.callback(os.close, self.descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"

    def enter(self):
        _must(_libc.setns(self.descriptor, _NEW_NETWORK))

    def ip(self, *commands):
        def run():
            self.enter()
            script = "\n".join(commands)
            return subprocess.run(
                ["ip", "-batch", "-"], input=script, text=True, capture_output=True, timeout=30
            )

        done = _on_spare_thread(run)
        if done.returncode:
            raise OSError(done.stderr.strip())


class Host:
    """Has loopback and `interface`, at `ip`. Every host's `name` resolves on every other."""

    interface = "eth0"

    def __init__(self, number, switch, hosts_file, cleanup):
        self.name = f"host{number}"
        self.ip = f"10.77.0.{number + 1}"
        self._switch = switch
        self._hosts_file = hosts_file
        self._namespace = _Namespace(cleanup)
        switch.ip(
            f"link add {self.name} type veth peer name eth0 netns {self._namespace.path}",
            f"link set {self.name} master switch up",
        )
        self._namespace.ip(
            "link set lo up", f"address add {self.ip}/24 dev eth0", "link set eth0 up"
        )

    def run(self, function, *args):
        """Move here for good, then call `function`. For a forked child that has no threads yet."""
        self._namespace.enter()
        _must(_libc.unshare(_NEW_HOSTNAME))
        _mount_over("/etc/hosts", self._hosts_file)
        socket.sethostname(self.name)
        return function(*args)

    def unplug(self):
        """Its packets vanish at the switch, so neither side's kernel is told."""
        self._switch.ip(f"link set {self.name} nomaster")

    def plug_in(self):
        self._switch.ip(f"link set {self.name} master switch")


class Network(contextlib.ExitStack):
    """Gives a list of `count` hosts, or skips the test where namespaces cannot be made."""

    def __init__(self, count):
        super().__init__()
        self._count = count

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            try:
                switch = _Namespace(cleanup)
                switch.ip("link add switch type bridge", "link set switch up")
            except OSError as error:
                pytest.skip(f"cannot make network namespaces, which takes root and `ip`: {error}")
            names = cleanup.enter_context(tempfile.NamedTemporaryFile("w"))
            hosts = [Host(number, switch, names.name, cleanup) for number in range(self._count)]
            for ip, name in [("127.0.0.1", "localhost"), *((h.ip, h.name) for h in hosts)]:
                # torch looks an IPv4 peer up in its IPv6 form.
                print(f"{ip} {name}\n::ffff:{ip} {name}-mapped", file=names, flush=True)
            self.push(cleanup.pop_all())
        return hosts


def sealed(command):
    """`command`, wrapped to run with loopback alone, and so that no process of its outlives it.

    Skips the test where namespaces cannot be made.
    """
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # torch looks its peers up in their IPv6 form, and there is no name server to ask.
    names = ["127.0.0.1 localhost $(uname -n)", "127.0.0.2 second"]
    names += ["::ffff:127.0.0.1 first-mapped", "::ffff:127.0.0.2 second-mapped"]
    setup = [
        "ip link set lo up",
        "hosts=$(mktemp)",
        *(f'echo "{line}" >> "$hosts"' for line in names),
        '{ mount --bind "$hosts" /etc/hosts; mounted=$?; rm "$hosts"; [ $mounted = 0 ]; }',
    ]
    # The shell stays as process 1, to reap orphans.
    wrapper = [*unshare, "sh", "-c", " && ".join([*setup, '"$@"; exit $?']), "sh"]
    try:
        subprocess.run([*wrapper, "true"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make namespaces, which takes root, `unshare` and `ip`: {error}")
    return [*wrapper, *command]
