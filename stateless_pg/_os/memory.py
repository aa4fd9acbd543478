"""How much memory this process may use."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path, PurePosixPath


def limit(root: Path = Path("/")) -> int:
    """The machine's, or less under a cgroup, as in a container. `root` holds /proc and /sys."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).split("\n")[:-1]:
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):  # version 2, and version 1
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = PurePosixPath(path.lstrip("/"))
            # Every ancestor's limit holds too, and a container may see its own cgroup as the root.
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # none is written as "max"
                    file = root / "sys/fs/cgroup" / controllers / group / name
                    limits.append(int(file.read_text()))
    return min(limits)
