"""Dataclasses that share cached bytecode remain independent."""

import dataclasses

import pytest

from opt_tool.cli import dataclass_cache


def test_classes_with_equal_fields_share_bytecode_but_not_defaults(monkeypatch):
    monkeypatch.setattr(dataclasses, "exec", exec, raising=False)  # removed after the test
    dataclass_cache.install_dataclass_cache()
    first_class, second_class = (
        dataclasses.make_dataclass(name, [("size", int, default)], frozen=True)
        for name, default in [("First", 1), ("Second", 2)]
    )
    assert first_class.__init__.__code__ is second_class.__init__.__code__
    assert (repr(first_class()), repr(second_class())) == ("First(size=1)", "Second(size=2)")
    assert first_class(2) == first_class(2) != second_class(2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        second_class().size = 3
