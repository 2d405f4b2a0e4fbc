"""The effects of a node, with those of the functions and regions that it runs."""

from prelite_passes.ir import Function, Module, Node, walk
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.ops.effects import AS_THEIR_FUNCTIONS, Effect, effect_of


class Effects:
    """Caches each node's effects, so make a new one after changing what a function does."""

    def __init__(self, module: Module, ops: OpRegistry) -> None:
        self._module = module
        self._ops = ops
        self._of_functions: dict[str, Effect] = {}
        self._of_ops: dict[str, Effect] = {}

    def of(self, node: Node) -> Effect:
        effect = self._own(node)
        if node.op in AS_THEIR_FUNCTIONS:
            effect = max([effect, *map(self._of_name, named_functions(node.attrs))])
        for region in node.regions:
            effect = max([effect, *(self.of(inner) for block in region for inner in block.nodes)])
        return effect

    def of_function(self, function: Function) -> Effect:
        nodes = (node for node in function.body.nodes if node not in self._module.housekeeping)
        return max(map(self.of, nodes), default=Effect.NONE)

    def _own(self, node: Node) -> Effect:
        if (effect := self._of_ops.get(op := node.op)) is None:
            effect = self._of_ops[op] = effect_of(op, self._ops)
        return effect

    def _of_name(self, name: str) -> Effect:
        if name not in self._of_functions:
            self._settle(name)
        return self._of_functions[name]

    def _settle(self, root: str) -> None:
        """Find the effects of `root` and all below it. Calls may nest deeply, and recur."""
        effects = self._of_functions
        callers: dict[str, list[str]] = {root: []}
        pending = [root]
        while pending:
            name = pending.pop()
            function = self._module.functions.get(name)
            if function is None or function.is_declaration:
                effects[name] = Effect.WRITES
                continue
            nodes = walk(function)
            effects[name] = max(map(self._own, nodes), default=Effect.NONE)
            calls = (node for node in nodes if node.op in AS_THEIR_FUNCTIONS)
            for callee in (each for node in calls for each in named_functions(node.attrs)):
                if callee not in callers and callee not in effects:
                    pending.append(callee)
                callers.setdefault(callee, []).append(name)
        changed = list(callers)
        while changed:
            name = changed.pop()
            for caller in callers[name]:
                if effects[caller] < effects[name]:
                    effects[caller] = effects[name]
                    changed.append(caller)
