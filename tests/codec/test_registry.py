"""Registered classes."""

import collections
import ctypes
import dataclasses
import enum

import pytest
import torch

from stateless_pg._codec import decode, encode, register_type
from stateless_pg.testing import run_ranks
from tests.support.classes import (
    Frozen,
    Money,
    Packet,
    Point,
    Scaled,
    registered_samples,
)
from tests.support.objects import assert_survives, pack, round_trip


def test_registered_instances_arrive_unchanged():
    for value in registered_samples():
        assert_survives(value)


def test_post_init_is_not_run_again_and_its_work_is_kept():
    assert vars(round_trip(Scaled(2, 3))) == {"value": 6, "double": 12, "extra": 3}


def test_registering_again_keeps_the_name():
    before = pack(Scaled(1, 1))
    assert register_type(Scaled) is Scaled
    assert register_type(Scaled, name="scaled") is Scaled
    assert pack(Scaled(1, 1)) == before


def test_a_name_cannot_be_taken_from_another_class():
    with pytest.raises(ValueError, match="Scaled has that name"):
        register_type(collections.namedtuple("Other", "a"), name="scaled")


def test_a_spawned_main_module_has_its_parents_name():
    parent = register_type(collections.namedtuple("Job", "a", module="__main__"))
    message = pack(parent(1))
    child = register_type(collections.namedtuple("Job", "a", module="__mp_main__"))
    assert type(decode(message)) is child


def test_a_subclass_needs_its_own_registration():
    class Special(Point):
        pass

    with pytest.raises(TypeError, match=r"register_type\(Special\)"):
        encode(Special(1))
    assert_survives(register_type(Special)(1))


def test_a_class_unknown_to_the_receiver_is_named():
    with pytest.raises(TypeError, match="'absent', which is not registered"):
        decode(pack(Scaled(1, 1)).replace(b"scaled", b"absent"))


@pytest.mark.parametrize(
    "define",
    [
        lambda field: dataclasses.make_dataclass("Data", [field])(1),
        lambda field: collections.namedtuple("Row", [*(f"f{i}" for i in range(99)), field])(
            *range(100)
        ),
        lambda field: enum.Enum("Choice", {"A": field}).A,
        lambda field: type("Raw", (ctypes.Structure,), {"_fields_": [(field, ctypes.c_int)]})(),
    ],
)
def test_a_class_whose_fields_differ_is_refused(define):
    old, new = define("old"), define("new")
    register_type(type(old))
    message = pack(old)
    register_type(type(new))
    with pytest.raises(TypeError, match=r"fields of .* differ"):
        decode(message)


@pytest.mark.parametrize(
    "pointer",
    [ctypes.c_char_p, ctypes.c_void_p * 2, ctypes.py_object, ctypes.POINTER(ctypes.c_int)],
)
def test_a_structure_with_a_pointer_cannot_be_registered(pointer):
    base = type("Base", (ctypes.Structure,), {"_fields_": [("p", pointer)]})
    with pytest.raises(TypeError, match="pointer"):
        register_type(type("Derived", (base,), {"_fields_": [("n", ctypes.c_int)]}))


@pytest.mark.parametrize(
    "cls", [int, Frozen(1), dataclasses.make_dataclass("Output", ["a"], bases=(dict,))]
)
def test_other_things_cannot_be_registered(cls):
    with pytest.raises(TypeError, match="register"):
        register_type(cls)


def test_a_default_that_hides_a_slot_does_not_replace_the_value():
    @register_type
    @dataclasses.dataclass(frozen=True)
    class Roomy(Frozen):
        size: int = 5

    assert round_trip(Roomy(7)).size == 7


def test_a_structure_keeps_its_python_attributes():
    packet = Packet(1)
    packet.origin = "here"
    assert round_trip(packet).origin == "here"


def test_any_class_travels_by_its_encode_and_decode():
    @register_type(name="bag", encode=list, decode=lambda items: Bag(items))
    class Bag(list):
        pass

    assert register_type(Bag) is Bag  # which keeps the pair
    assert_survives(Bag([torch.ones(2), Bag([Money(1)])]))
    with pytest.raises(TypeError, match=r"type object at obj\.encode\(\)\[0\]"):
        encode(Bag([object()]))


@pytest.mark.parametrize(
    ("cls", "options", "words"),
    [
        (Money, {"encode": str}, "together"),
        (Money, {"encode": str, "decode": "Money"}, "together"),
        (dict, {"encode": list, "decode": dict}, "as it is"),
        (object, {}, "without encode= and decode="),
    ],
)
def test_a_bad_pair_is_refused(cls, options, words):
    with pytest.raises(TypeError, match=words):
        register_type(cls, **options)


def test_what_a_callers_function_raises_is_a_type_error_that_breaks_nothing():
    def member(group):
        for failure in (KeyError("k"), ValueError("v")):

            def fail(_, failure=failure):
                raise failure

            for pair in ({"encode": fail, "decode": Money}, {"encode": id, "decode": fail}):
                register_type(Money, **pair)
                with pytest.raises(TypeError, match=r"code= .*raised") as refusal:
                    group.all_gather_obj(Money(1))
                assert refusal.value.__cause__ is failure
        register_type(Money, encode=id, decode=lambda _: None)
        with pytest.raises(TypeError, match="returned a NoneType"):
            group.all_gather_obj(Money(1))
        return group.all_gather_obj(group.rank)

    assert run_ranks(member, 2) == [[0, 1]] * 2
