"""Modules and functions as text."""

from collections.abc import Iterator
from dataclasses import replace

from prelite.formats.collector import collector_paused
from prelite.formats.mlir.text.attribute_parser import Entry
from prelite.formats.mlir.text.attribute_printer import braces
from prelite.formats.mlir.text.dense import Blobs
from prelite.formats.mlir.text.op_names import FUNCTION, MODULE
from prelite.formats.mlir.text.op_printer import OpPrinter
from prelite.formats.mlir.text.options import PrintOptions
from prelite.formats.mlir.text.origins import FunctionOrigin, MlirOrigin, OpOrigin
from prelite.formats.mlir.text.strings import name_text, quote
from prelite.formats.mlir.text.types import results_text, signature_text, type_text
from prelite.formats.mlir.text.value_names import ValueNames
from prelite_passes.ir import Attributes, Function, FunctionRef, Module, Node
from prelite_passes.ir.module import Library

_DEFAULT = PrintOptions()
_SYMBOL_KEYS = ("sym_name", "sym_visibility")


def print_mlir(module: Module, options: PrintOptions = _DEFAULT) -> str:
    return "".join(print_chunks(module, options))


def print_chunks(module: Module, options: PrintOptions = _DEFAULT) -> Iterator[str]:
    """Yield the module's text in pieces, so that a large constant is never copied whole."""
    origin = module.origin if isinstance(module.origin, MlirOrigin) else MlirOrigin()
    printer = _Printer(options, origin.names_as_attributes)
    printer.callees = module.functions
    attrs = module.graph.attrs.copy()
    if origin.name is not None:
        attrs["sym_name"] = origin.name
    closing = printer.open_module(attrs, "")
    items: list[Node | Function] = [*module.graph.body.nodes, *module.functions]
    last = max(origin.order.values(), default=0) + 1
    items.sort(
        key=lambda item: origin.order.get(item if isinstance(item, Node) else item.name, last)
    )
    if options.generic and not items:
        printer.lines.append("^bb0:")
    for item in items:
        with collector_paused():
            if isinstance(item, Node):
                printer.node(item, "  ", in_graph=False)
            else:
                printer.function(_with_gradient(item, module.gradients.get(item.name)), "  ")
        yield from printer.flush()
    printer.lines.append(closing + printer.loc(origin.loc, module.graph.location))
    printer.resources(origin.resources)
    yield from printer.flush()


def _with_gradient(function: Function, gradient: str | None) -> Function:
    stated = function.attrs.get("gradient")
    if gradient == (stated.name if isinstance(stated, FunctionRef) else None):
        return function
    if gradient is None and "gradient" in function.attrs.edited_keys():
        return function
    attrs = function.attrs.without("gradient")
    if gradient is not None:
        attrs["gradient"] = FunctionRef(gradient)
    return replace(function, attrs=attrs)


class _Printer(OpPrinter):
    def flush(self) -> Iterator[str]:
        text, self.lines = "\n".join([*self.lines, ""]), []
        return self.attributes.chunks(text)

    def open_module(self, attrs: Attributes, indent: str) -> str:
        """Print a module's first line, and give its last."""
        entries = self.attributes.entries(attrs)
        entries |= getattr(attrs.source, "fields", {})
        if self.options.generic:
            own = braces([entries.pop(key) for key in _SYMBOL_KEYS if key in entries])
            self.lines.append(f'{indent}"{MODULE}"(){own and f" <{own[1:]}>"} ({{')
            return f"{indent}}}){braces(list(entries.values()))} : () -> ()"
        symbol = ""
        if isinstance(name := attrs.get("sym_name"), str):
            symbol = f" @{name_text(name)}"
            del entries["sym_name"]
        rest = braces(list(entries.values()))
        self.lines.append(f"{indent}module{symbol}{rest and f' attributes{rest}'} {{")
        return f"{indent}}}"

    def symbol(self, node: Node, indent: str) -> None:
        origin = node.origin if isinstance(node.origin, OpOrigin) else OpOrigin("", "")
        if origin.function:
            self.function(replace(origin.function, blocks=node.regions[0]), indent)
            return
        outer = self.values, self.callees
        self.values, self.callees = ValueNames(), Library()
        closing = self.open_module(node.attrs, indent)
        self.region(node.regions[0], MODULE, indent, is_declared=not self.options.generic)
        self.lines.append(closing + self.loc(origin.loc, node.location))
        self.values, self.callees = outer

    def function(self, function: Function, indent: str) -> None:
        outer, self.values = self.values, ValueNames()
        origin = function.origin
        visibility, loc = origin if isinstance(origin, FunctionOrigin) else ("", None)
        if function.public != (visibility in ("", "public")):
            visibility = "" if function.public else "private"
        returns = [type_text(result.type) for result in function.results]
        head, tail = (self._generic_header if self.options.generic else self._header)(
            function, visibility, returns
        )
        tail += self.loc(loc, function.location)
        if function.is_declaration and not self.options.generic:
            self.lines.append(f"{indent}{head.removesuffix(' {')}{tail.removeprefix('}')}")
        else:
            self.lines.append(indent + head)
            if not function.is_declaration:
                self.region(function.blocks, FUNCTION, indent, returns, not self.options.generic)
            self.lines.append(indent + tail)
        self.values = outer

    def _port_attributes(self, function: Function) -> tuple[list[str], list[str]]:
        return (
            [self.attributes.dictionary(v.node.attrs, prefixed=True) for v in function.arguments],
            [self.attributes.dictionary(r.attrs, prefixed=True) for r in function.results],
        )

    def _header(self, function: Function, visibility: str, returns: list[str]) -> tuple[str, str]:
        of_arguments, of_results = self._port_attributes(function)
        parameters = ", ".join(
            f"{type}{attrs}" if function.is_declaration else f"{name}: {type}{attrs}{loc}"
            for ((name, type), loc), attrs in zip(
                self.parameters(function.body), of_arguments, strict=True
            )
        )
        head = (
            f"{FUNCTION} {visibility}{visibility and ' '}@{name_text(function.name)}({parameters})"
        )
        if any(of_results):
            head += f" -> ({', '.join(map(str.__add__, returns, of_results))})"
        elif returns:
            head += f" -> {results_text(returns)}"
        attrs = self.attributes.dictionary(function.attrs, prefixed=True)
        return f"{head}{attrs and f' attributes{attrs}'} {{", "}"

    def _generic_header(
        self, function: Function, visibility: str, returns: list[str]
    ) -> tuple[str, str]:
        inputs = [type_text(value.type) for value in function.arguments]
        own = [
            Entry("function_type", signature_text(inputs, returns)),
            Entry("sym_name", quote(function.name)),
        ]
        if visibility:
            own.append(Entry("sym_visibility", quote(visibility)))
        ports = zip(("arg_attrs", "res_attrs"), self._port_attributes(function), strict=True)
        for key, dictionaries in ports:
            if any(dictionaries):
                own.append(Entry(key, f"[{', '.join(d[1:] or '{}' for d in dictionaries)}]"))
        attrs = self.attributes.dictionary(function.attrs, prefixed=True)
        return f'"{FUNCTION}"() <{braces(own)[1:]}> ({{', f"}}){attrs} : () -> ()"

    def resources(self, others: dict[tuple[str, str], Blobs]) -> None:
        sections: dict[str, list[str]] = {}
        owners = {("dialect_resources", "builtin"): self.attributes.blobs, **others}
        for (section, owner), blobs in owners.items():
            if blobs:
                listed = ",\n".join(
                    f"      {name_text(name)}: {self.attributes.carry(blob, {})}"
                    for name, blob in blobs.items()
                )
                text = f"    {name_text(owner)}: {{\n{listed}\n    }}"
                sections.setdefault(name_text(section), []).append(text)
        if sections:
            texts = [f"  {name}: {{\n" + ",\n".join(o) + "\n  }" for name, o in sections.items()]
            self.lines += ["", "{-#", ",\n".join(texts), "#-}"]
