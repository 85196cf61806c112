"""Memoized verification of single ops."""

from xdsl.ir import Operation

from opt_tool.dialects.core.xdsl_compat import get_operands


class VerificationCache:
    """Runs `verify_` once per combination of op class, properties, operand and result types.

    Models repeat their ops, and equal types and attributes are usually interned, so keys use `id`.
    """

    def __init__(self) -> None:
        # Each entry references the attributes in its key, so that their ids are not reused.
        self._attributes_by_verified_key: dict[tuple[object, ...], object] = {}

    def verify_op(self, op: Operation) -> None:
        """Raise VerifyException if `op`, an ONNX op or a layer, is invalid."""
        if op.regions or op.attributes:
            op.verify_()
            return
        attributes = [value.type for value in (*get_operands(op), *op.results)]
        attributes += op.properties.values()
        key = (type(op), len(op.results), *op.properties, *map(id, attributes))
        if key not in self._attributes_by_verified_key:
            op.verify_()
            self._attributes_by_verified_key[key] = attributes
