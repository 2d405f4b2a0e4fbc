"""A node's attributes as MLIR wants them, with those that the IR holds in other fields."""

from prelite.formats.mlir.text.attribute_parser import Entries, Entry
from prelite.formats.mlir.text.attribute_printer import AttributePrinter, braces
from prelite.formats.mlir.text.dictionary import Dictionary
from prelite.formats.mlir.text.op_names import CALL, CONTROL_FLOW
from prelite.formats.mlir.text.origins import OpOrigin
from prelite.formats.mlir.text.strings import name_text, quote
from prelite_passes.ir import FunctionRef, Node
from prelite_passes.ir.opcodes import CALLS


class NodeAttributes:
    def __init__(self, printer: AttributePrinter, add_names: bool, drop_names: bool) -> None:
        self._printer = printer
        self._add_names = add_names
        self._drop_names = drop_names
        self._printed: dict[tuple[Dictionary, str, str], tuple[str, str]] = {}

    def generic(self, node: Node, name: str) -> tuple[str, str]:
        """The properties and the other attributes, each with a leading blank."""
        source = node.attrs.source
        key = None
        if (
            isinstance(source, Dictionary)
            and not node.attrs.edited_keys()
            and not (node.name and (self._add_names or "name" in source.fields))
        ):
            key = (source, node.op, node.device)
            if printed := self._printed.get(key):
                return printed
        entries = self.entries(node, name).values()
        properties = braces([entry for entry in entries if entry.is_property])
        printed = (
            properties and f" <{properties[1:]}>",
            braces([entry for entry in entries if not entry.is_property]),
        )
        if key:
            self._printed[key] = printed
        return printed

    def entries(self, node: Node, name: str) -> Entries:
        attrs = node.attrs
        is_tensorflow = name.startswith(("tf.", "tf_executor."))
        is_tflite = name.startswith("tfl.")
        entries = self._printer.entries(
            attrs, numbers="f32" if is_tensorflow else "i32" if is_tflite else ""
        )
        fields = attrs.source.fields if isinstance(attrs.source, Dictionary) else {}

        def put(key: str, text: str) -> None:
            entries[key] = Entry(key, text, key in fields and fields[key].is_property)

        if node.device or "device" in fields:
            put("device", quote(node.device))
        is_from_text = isinstance(node.origin, OpOrigin)
        # The name of a TFLite node is that of its tensor, which is part of the file.
        shows_name = (
            "name" in fields
            or (is_tflite and not is_from_text)
            or (is_tensorflow and self._add_names)
        )
        is_dropped = is_tensorflow and self._drop_names
        if node.name and shows_name and not is_dropped and "name" not in entries:
            put("name", quote(node.name))
        if name in CONTROL_FLOW:
            if node.op.startswith("Stateless") or "is_stateless" not in entries:
                put("is_stateless", "true" if node.op.startswith("Stateless") else "false")
            if not is_from_text and name == "tf.While" and attrs.get("output_shapes"):
                put("shape_invariant", "")
        for key in ("config", "config_proto", "executor_type"):
            if name == "tf.StatefulPartitionedCall" and key not in entries:
                put(key, '""')
        if name in CONTROL_FLOW or node.op in CALLS:
            self._flatten_callees(node, entries)
        if name == CALL and "f" in entries and "callee" not in entries:
            entries["f"] = Entry("callee", entries["f"].text, is_property=True)
        elif "callee" in entries.get("f", ())[:1]:  # A pass made another op of a func.call.
            entries["f"] = Entry("f", entries["f"].text)
        return entries

    def _flatten_callees(self, node: Node, entries: Entries) -> None:
        """Print each edited callee as a bare symbol, which is all that these ops take.

        TensorFlow puts the attributes that it binds beside it, as in `f.T`.
        """
        for key in node.attrs.edited_keys():
            if isinstance(callee := node.attrs.get(key), FunctionRef) and callee.attrs:
                entries[key] = entries[key]._replace(text=f"@{name_text(callee.name)}")
                for inner, value in callee.attrs.items():
                    text = self._printer.value(value, "f32")
                    entries[f"{key}.{inner}"] = Entry(f"{key}.{inner}", text)
