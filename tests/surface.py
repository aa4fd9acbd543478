"""Lists everything that users may rely on. `python -m tests.surface` prints it."""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import stateless_pg
from stateless_pg import cli

PACKAGE = Path(__file__).parents[1] / "stateless_pg"
_PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__next__", "__len__", "__getitem__", "__add__")
_ONLY_RETURNED = ("Affinity", "Summary", "WeightStream", "Work")


def modules():
    """Every module with no underscore in its path."""
    paths = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
    names = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    return [importlib.import_module(name) for name in sorted(names) if "._" not in name]


def exports():
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules() for name in _all(m)}


def _all(module):
    return [] if module.__name__ == "stateless_pg.integrations" else module.__all__


def signature(function):
    """Names, kinds and defaults. Annotations may change freely."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _members(cls):
    fields = getattr(cls, "__dataclass_fields__", ())
    ours = [base for base in cls.__mro__ if base.__module__.startswith(stateless_pg.__name__)]
    names = {name for base in ours for name in vars(base)}.union(fields)
    for name in sorted(name for name in names if name[0] != "_" or name in _PROTOCOLS):
        member = getattr(cls, name, None)
        yield name + (signature(member) if callable(member) and name[0] != "_" else "")


def _python_lines():
    seen = {}
    for name, value in exports().items():
        if seen.setdefault(value, name) != name:
            yield f"{name} = {seen[value]}"
        elif inspect.isclass(value):
            bases = [b.__name__ for b in value.__mro__[1:-1] if issubclass(value, Exception)]
            made = "" if value.__name__ in _ONLY_RETURNED else signature(value)
            yield name + made + (f" is a {', '.join(bases[:-2])}" if bases else "")
            yield from (f"{name}.{member}" for member in _members(value))
        else:
            yield name + signature(value)


def _command_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command.prog
                yield from _command_lines(command)
        elif action.dest != "help":
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            default = "" if action.default in (None, argparse.SUPPRESS) else f" = {action.default}"
            flags = " ".join(action.option_strings) or action.dest
            yield f"{parser.prog} {flags}{choices}{default}"


def _variables():
    sources = [*PACKAGE.rglob("*.py"), *PACKAGE.parent.glob("csrc/*/*.cpp")]
    names = {n for path in sources for n in re.findall(r'"(STATELESS_PG_\w+)"', path.read_text())}
    return [f"${name}" for name in sorted(names)]


def lines():
    return [*_python_lines(), *_command_lines(cli._parser()), *_variables()]


if __name__ == "__main__":
    print(*lines(), sep="\n")
