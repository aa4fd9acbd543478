"""Show a server's groups, what each member is waiting in, and who is missing.

The address may be that of a group made by create(), or with --torch that of the store of a job on
the torch.distributed backend "stateless". A token is read from STATELESS_PG_TOKEN.
"""

from __future__ import annotations

import argparse
import json
from typing import Any

from stateless_pg._core.deadline import to_seconds
from stateless_pg._core.text import name_ranks, printable
from stateless_pg._group import server_status
from stateless_pg.errors import StatelessError

_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", help="the server's host:port")
    parser.add_argument(
        "--torch", action="store_true", help="the address is a job's MASTER_ADDR:MASTER_PORT"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--timeout", type=float, default=10, help="seconds to wait (%(default)s)")


def run(options: argparse.Namespace) -> int:
    ask = _torch_job_status if options.torch else server_status
    groups = ask(options.address, to_seconds(options.timeout))
    if options.json:
        print(json.dumps({"version": _JSON_VERSION, "groups": groups}, indent=2))
        return 0
    blocks = ["\n".join(map(printable, _describe(group))) for group in groups]
    print("\n\n".join(blocks) or "no groups")
    return 0


def _torch_job_status(address: str, seconds: float) -> list[dict[str, Any]]:
    """A job that has restarted still lists its former servers, so one answer is enough."""
    # Only now, as importing it registers the backend with torch.
    from stateless_pg.integrations.torch_distributed._addresses import servers_of

    answers, errors = [], []
    for server in servers_of(address, seconds):
        try:
            answers.append(server_status(server, seconds))
        except StatelessError as error:
            errors.append(error)
    if errors and not answers:
        raise errors[-1]
    return [group for groups in answers for group in groups]


def _describe(group: dict[str, Any]) -> list[str]:
    name = f'"{group["name"]}"' if group["name"] else "(unnamed)"
    lines = [f"group {name}: {group['state']}, world size {group['world_size']}"]
    if group["cause"]:
        lines.append(f"  cause: {group['cause']}")
    if group["missing"]:
        lines.append(f"  missing: {name_ranks(group['missing'])}")
    rows = [("rank", "host", "pid", "state")]
    for member in group["members"]:
        waits = [f"in {wait['call']} for {wait['seconds']:.1f} s" for wait in member["waiting"]]
        rank = "any" if member["rank"] is None else str(member["rank"])
        state = member["left"] or ", ".join(waits) or "not waiting"
        rows.append((rank, printable(member["host"]), str(member["pid"]), state))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return lines + [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
