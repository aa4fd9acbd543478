"""The `stateless-pg` command."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from stateless_pg import StatelessError
from stateless_pg.cli import _bench, _demo, _doctor, _serve, _status
from stateless_pg.testing import RankError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(options.run(options))
    except (ValueError, TypeError) as error:
        options.parser.error(str(error))
    except (StatelessError, RankError) as error:
        ours = isinstance(error.__cause__, StatelessError)
        print(f"stateless-pg: {error.__cause__ if ours else error}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stateless-pg", description="Process groups with no global state."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("stateless-pg")
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (_demo, _bench, _serve, _status, _doctor):
        name, summary = module.__name__.rpartition("._")[2], (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    return parser
