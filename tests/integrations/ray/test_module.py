"""The module's surface, where no Ray has been started."""

import importlib
import sys

import pytest

import stateless_pg.integrations.ray as module
from stateless_pg import RendezvousError


def test_nothing_but_the_exports_has_a_public_name():
    assert {name for name in vars(module) if not name.startswith("_")} == set(module.__all__)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, module.__name__)
    with pytest.raises(ImportError, match=r"pip install '\.\[ray\]'"):
        importlib.import_module(module.__name__)


def test_it_never_starts_ray_by_itself(monkeypatch):
    # Were the guard to fail, Ray would then raise rather than start outside a namespace.
    monkeypatch.setattr("ray._private.auto_init_hook.enable_auto_connect", False)
    for function, *arguments in [
        (module.create_nccl_communicator_in_ray, 0, 2, "group"),
        (module.create_process_group_in_ray, 0, 2, "group"),
        (module.ActorGroup.create, dict, 2),
    ]:
        with pytest.raises(RendezvousError, match=r"ray\.init"):
            function(*arguments)
