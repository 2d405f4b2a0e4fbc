"""A whole file: its aliases, ops and resources, gathered into a module."""

import re

from prelite.common.files import decode_text
from prelite.formats.collector import collector_paused
from prelite.formats.mlir.text.attribute_parser import read_attribute
from prelite.formats.mlir.text.op_names import MODULE
from prelite.formats.mlir.text.origins import BlockOrigin
from prelite.formats.mlir.text.parser import Parser
from prelite.formats.mlir.text.scanner import NAME, Scanner
from prelite.formats.mlir.text.scope import Region
from prelite.formats.mlir.text.strings import STRING, SUFFIX, name_of
from prelite.formats.mlir.text.types import read_type
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Block, FunctionRef, Module, Tensor

_BYTECODE = b"ML\xefR"
_ALIAS = re.compile(f"[#!]{SUFFIX}")
_RESOURCE = re.compile(f"{STRING}|true|false")


def read_mlir(content: bytes | str, file: str, first_line: int = 1) -> Module:
    parser = Parser(Scanner(_text(content, file), file or "-", first_line))
    with collector_paused():
        return _module(parser, _top_level(parser))


def _text(content: bytes | str, file: str) -> str:
    if isinstance(content, str):
        if content.isascii():
            return content.replace("\r\n", "\n")
        content = content.encode(errors="surrogatepass")
    if content.startswith(_BYTECODE):
        hint = "turn it into text with mlir-opt or tf-opt first"
        raise PreliteError("this is MLIR bytecode, and only text can be read", file, hint)
    return decode_text(content, file)


def _top_level(parser: Parser) -> Block:
    scanner = parser.scanner
    block = Block(ordered=True, origin=BlockOrigin())
    parser.scope.regions.append(Region(MODULE, [block]))
    while not scanner.at_end:
        if alias := scanner.match(_ALIAS):
            _define_alias(parser, alias[0], alias.start())
        elif scanner.accept("{-#"):
            _resources(parser)
        else:
            parser.operation(block)
    parser.scope.close_region()
    for name, offset in parser.awaited_aliases.items():
        if name not in parser.locations:
            raise scanner.error(f"undefined location '{name}'", offset)
    for node in parser.located:
        node.name = parser.locations.name_in(node.origin.loc.text)
    return block


def _define_alias(parser: Parser, name: str, start: int) -> None:
    scanner = parser.scanner
    if name in scanner.aliases or name in parser.locations:
        raise scanner.error(f"redefinition of '{name}'", start)
    if "." in name:
        raise scanner.error("an alias may not have a '.' in its name", start)
    scanner.expect("=")
    if name[0] == "!":
        scanner.aliases[name] = read_type(scanner).spelling
    elif scanner.accept_word("loc"):
        parser.locations.define(name, scanner)
    else:
        scanner.aliases[name] = read_attribute(scanner)


def _resources(parser: Parser) -> None:
    scanner = parser.scanner

    def key() -> str:
        name = name_of(scanner.take(NAME, "a name")[0])
        scanner.expect(":")
        return name

    def owner(section: str) -> None:
        place = (section, key())
        found = scanner.enclosed("{", lambda: (key(), scanner.take(_RESOURCE, "a string")[0]))
        if place == ("dialect_resources", "builtin"):
            parser.blobs.update(found)
        else:
            parser.origin.resources.setdefault(place, {}).update(found)

    def section() -> None:
        name = key()
        scanner.enclosed("{", lambda: owner(name))

    if not scanner.sees("#-}"):
        scanner.separated(section)
    scanner.expect("#-}")


def _module(parser: Parser, block: Block) -> Module:
    origin = parser.origin
    module = Module(origin=origin)
    module.graph.body.ordered = True
    if len(block.nodes) == 1 and (top := block.nodes[0]).op == MODULE:
        block, origin.loc = top.regions[0][0], top.origin.loc
        module.graph.attrs, module.graph.location = top.attrs, top.location
        if isinstance(name := top.attrs.get("sym_name"), str):
            origin.name = name
            del top.attrs["sym_name"]
    for position, node in enumerate(block.nodes):
        if function := node.origin.function:
            if function.name in module.functions:
                raise parser.scanner.error_at(f"redefinition of '@{function.name}'", node.location)
            module.functions.add(function)
            origin.order[function.name] = position
            if isinstance(gradient := function.attrs.get("gradient"), FunctionRef):
                module.gradients[function.name] = gradient.name
            continue
        module.graph.body.nodes.append(node)
        origin.order[node] = position
        if node.op == "tf_saved_model.global_tensor":
            name, value = node.attrs.get("sym_name"), node.attrs.get("value")
            if isinstance(name, str) and isinstance(value, Tensor):
                module.variables[name] = value
    return module
