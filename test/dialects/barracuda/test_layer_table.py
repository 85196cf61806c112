"""Layer classes that are defined on first use."""

from opt_tool.dialects.barracuda import ACTIVATED_KINDS, LAYERS
from opt_tool.dialects.barracuda.layer import ActivatedLayer
from opt_tool.dialects.core.lazy_table import LazyTable


def test_table_defines_each_class_once_on_lookup():
    defined_kinds = []

    def define_class(layer_kind):
        defined_kinds.append(layer_kind)
        return type(layer_kind, (), {})

    layer_table = LazyTable(["relu", "add"], define_class)
    assert (
        "add" in layer_table and "conv" not in layer_table and list(layer_table) == ["relu", "add"]
    )
    assert layer_table["relu"] is layer_table["relu"]
    assert defined_kinds == ["relu"]


def test_activated_kinds_lists_every_activated_layer():
    expected_kinds = {
        layer_kind
        for layer_kind, layer_class in LAYERS.items()
        if issubclass(layer_class, ActivatedLayer)
    }
    assert set(ACTIVATED_KINDS) == expected_kinds
