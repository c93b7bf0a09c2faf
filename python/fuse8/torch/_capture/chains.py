"""The chains in a captured graph, and the edits that keep the graph valid."""

import json
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from fuse8.torch._capture import strides
from fuse8.torch._capture.nodes import PURE, consumers, example, is_barrier, name_of
from fuse8.torch._chain.autograd import NO_RECIPE, call
from fuse8.torch._chain.steps import base_count

_SWITCHES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}
# The tensors that a step takes, from its fields. A program exported by an earlier release lacks `stored`.
_TENSOR_COUNTS: dict[str, Callable[[Any], int]] = {
    "norm": lambda fields: 1 + fields[3],
    "linear": base_count,
    "activation": lambda fields: 0,
    "experts": lambda fields: 4 + 2 * (fields[3] + sum(fields[8:])),
    "expert_linear": lambda fields: 2 + fields[3] + sum(fields[6:]),
}


def module_path(node: Node) -> str:
    """The innermost module that the node's code ran in, from the captured one."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    names = re.findall(r"\w+", stack[-1][0]) if stack else []
    return ".".join(name for name in names[2:] if name != "_modules")


@dataclass(eq=False)
class Chain:
    """Its steps hold nodes where a module's hold tensors."""

    x: Node
    width: int
    steps: list[Any]
    dtype: torch.dtype
    modules: list[str] = field(default_factory=list)
    recipe: str = NO_RECIPE
    keys: list[Node] = field(default_factory=list)
    hands_on: bool = False
    # For a rotation: the order that brings the tokens' dimensions to the front of what its tables multiplied.
    table_axes: tuple[int, ...] = ()
    node: Any = None

    @property
    def kinds(self) -> list[str]:
        return [fields[0] for fields, _ in self.steps]

    @property
    def operands(self) -> list[Node]:
        return [tensor for _, tensors in self.steps for tensor in tensors]

    @property
    def result(self) -> Node:
        return self.output(0)

    def output(self, index: int) -> Node:
        found: Node | None = next((user for user in self.node.users if user.args[1] == index), None)
        with self.node.graph.inserting_after(self.node):
            return found or self.node.graph.call_function(operator.getitem, (self.node, index))

    def update(self) -> None:
        """Gives the node its arguments, after a change."""
        described = "block", self.width, tuple(fields for fields, _ in self.steps), self.recipe, self.dtype
        self.node.args = described, [self.x, *self.operands], self.keys, self.hands_on


def _from_operator(node: Node) -> Chain | None:
    """That of a module. Functions such as `rotary` stay as they are."""
    if getattr(node.target, "overloadpacket", None) is not torch.ops.fuse8.chain:
        return None
    arguments: Any = node.args
    (x, *tensors), keys, text = arguments
    _, width, listed, recipe, dtype, *_ = json.loads(str(text))
    if any(fields[0] not in _TENSOR_COUNTS for fields in listed):
        return None
    steps = []
    for fields in listed:
        own = [tensors.pop(0) for _ in range(_TENSOR_COUNTS[fields[0]](fields))]
        steps.append((tuple(tuple(item) if isinstance(item, list) else item for item in fields), own))
    dtype = getattr(torch, dtype.removeprefix("torch."))
    return Chain(x, width, steps, dtype, [module_path(node)], recipe, list(keys))


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._chains: dict[Node, Chain] = {}
        self._switches = [node for node in graph.nodes if name_of(node) in _SWITCHES]
        self._barriers = [node for node in graph.nodes if is_barrier(node) and node not in self._switches]
        for node in graph.nodes:
            if (chain := _from_operator(node)) is not None:
                node.target, chain.node, self._chains[node] = call, node, chain
                chain.update()

    @property
    def chains(self) -> list[Chain]:
        return [self._chains[node] for node in self.graph.nodes if node in self._chains]

    def chain_at(self, node: Any) -> Chain | None:
        return self._chains.get(node)

    def producer(self, node: Any) -> Chain | None:
        """The chain whose one output this is, if just one node reads it."""
        is_output = isinstance(node, Node) and node.target is operator.getitem and len(node.users) == 1
        chain = self._chains.get(node.args[0]) if is_output else None
        return chain if chain is not None and len(chain.node.users) == 1 and node.args[1] == 0 else None

    def may_move(self, nodes: Iterable[Node]) -> bool:
        """Whether work may move among these nodes' places."""
        places = sorted(nodes)
        is_open = not any(places[0] < barrier < places[-1] for barrier in self._barriers)
        return is_open and len(set(map(self._modes, places))) == 1

    def _modes(self, node: Node) -> tuple[bool, tuple[Node, ...]]:
        """Whether grad mode is the other one than at the start, and the autocast contexts that are open."""
        switches = [switch for switch in self._switches if switch < node]
        grad = [switch.args[0] for switch in switches if name_of(switch) == "_set_grad_enabled"]
        left = [switch.args[0] for switch in switches if name_of(switch) == "_exit_autocast"]
        entered = (
            switch for switch in switches if name_of(switch) == "_enter_autocast" and switch not in left
        )
        return bool(grad) and grad[0] == grad[-1], tuple(entered)

    def add(self, chain: Chain, after: Node) -> Chain:
        chain.node = self.call(after, call)
        self._chains[chain.node] = chain
        chain.update()
        return chain

    def call(self, after: Node, function: Callable[..., Any], *args: Any) -> Node:
        with self.graph.inserting_after(after):
            return self.graph.call_function(function, args)

    def may_replace(self, node: Node) -> bool:
        return not strides.shows_gaps(node, self._chains)

    def replace(self, old: Node, new: Node, dtype: torch.dtype | None = None, is_part: bool = False) -> None:
        """`new` has the values of `old`, in `dtype` if that is given. It is contiguous, unless `is_part`."""
        wanted, order = example(old).dtype, strides.traced_order(old)
        new.meta.setdefault("example_value", example(old))
        if (is_part or order != tuple(sorted(order))) and strides.are_relied_on(old, self._chains):
            new = self.call(new, strides.in_order, new, order)
            new.meta["example_value"] = example(old)
        widened = None
        for user in list(old.users):
            if dtype in (None, wanted) or _is_cast_anyway(old, user, dtype):
                user.replace_input_with(old, new)
            else:
                widened = widened or self.call(new, torch.Tensor.to, new, wanted)
                widened.meta["example_value"] = example(old)
                user.replace_input_with(old, widened)
            if (chain := self._chains.get(user)) is not None:
                self._reread(chain)
        self.discard(old)

    def discard(self, node: Node) -> None:
        """Erases it if nothing reads it, and then what only it read."""
        is_pure = node in self._chains or (name_of(node) in PURE and node not in self._barriers)
        if node.users or node._erased or not is_pure:
            return
        inputs = node.all_input_nodes
        self.graph.erase_node(node)
        for earlier in inputs:
            self.discard(earlier)

    @staticmethod
    def _reread(chain: Chain) -> None:
        chain.x, *tensors = chain.node.args[1]
        chain.steps = [(fields, [tensors.pop(0) for _ in own]) for fields, own in chain.steps]


def _is_cast_anyway(node: Node, user: Node, dtype: torch.dtype | None) -> bool:
    """Autocast gives attention its own dtype, so widening q and k on their way there would be wasted."""
    device = example(node).device.type
    readers = consumers(user) if user in node.users and user not in consumers(node) else {user}
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype
    return casts and all(name_of(reader) == "scaled_dot_product_attention" for reader in readers)
