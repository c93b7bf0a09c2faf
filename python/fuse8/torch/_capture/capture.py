"""Has TorchDynamo capture a block, with a back end that only swaps parts of the graph for chains.

Dynamo's guards decide whether a graph suits a call. Nothing is generated or compiled.
"""

import threading
import types
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch._dynamo
from torch import nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule, Node

from fuse8.torch._capture import guards, nodes, strides
from fuse8.torch._capture.chains import Chain
from fuse8.torch._capture.rewrite import depends_on_strides, rewrite
from fuse8.torch._chain.autograd import fixed_call

MISSED = object()
# A block whose code reads its own number needs a graph for each, and FSDP2's blocks need their guards too.
_SETTINGS = {
    "recompile_limit": 128,
    "accumulated_recompile_limit": 256,
    "optimize_ddp": False,
    "skip_fsdp_guards": False,
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,
}
_lock = threading.RLock()
_NOT_WORK = nodes.LAYOUTS | {"size", "unsafe_split_with_sizes", ""}


def _entry(block: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISSED
    return block._own_forward(*args, **kwargs)


class Capture:
    """The graphs of all the blocks that are built alike.

    Attributes:
        chains: For each part of the block, the steps of the chain that it joined in the last graph.
        left: The operations of that graph that PyTorch runs.
        refusals: For each block, the kinds of call that could not be captured, and why.
        has_run: For each block, whether it has run a graph, or has only met caches that forbid one.
    """

    MISSED = MISSED

    def __init__(self, name: str) -> None:
        self.chains: dict[str, list[str]] = {}
        self.left: list[str] | None = None
        self.refusals: WeakKeyDictionary[nn.Module, dict[Any, str]] = WeakKeyDictionary()
        self.has_run: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        # Dynamo keeps its graphs with the code, and what it learns of changing sizes with the code's name.
        entry = types.FunctionType(_entry.__code__.replace(co_name=f"{name}_{id(self):x}"), globals())
        self.replay: Callable[..., Any] = torch._dynamo.run(entry)
        self._entry = entry

    @staticmethod
    def may_record() -> bool:
        return bool(torch._dynamo.eval_frame._stance.stance == "default")

    def record(
        self, block: nn.Module, args: Any, kwargs: Any, hooked: Sequence[nn.Module]
    ) -> tuple[Any, str]:
        """Captures the call and runs it. If it cannot, nothing has run: `MISSED`, and the reason."""
        with _lock, ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(_SETTINGS))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"torch\._dynamo")
            for module in hooked:  # Their hooks are idle, but cannot be traced.
                stack.callback(setattr, module, "_forward_hooks", module._forward_hooks)
                module._forward_hooks = type(module._forward_hooks)()
            compiled = torch.compile(self._entry, backend=_Backend(self), fullgraph=True)
            try:
                return compiled(block, args, kwargs), "TorchDynamo is switched off"
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                cause = getattr(error, "inner_exception", error)
                return MISSED, str(cause).strip().partition("\n")[0] or type(cause).__name__


def _work_of(node: Node) -> str:
    if isinstance(node.target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)):
        return str(node.target)
    return nodes.name_of(node) if isinstance(nodes.example(node), torch.Tensor) else ""


class _Backend:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def __call__(self, module: GraphModule, _inputs: Any) -> Callable[..., Any]:
        if depends_on_strides(module) or any(
            "flex_attention" in str(node.target) for node in module.graph.nodes
        ):
            raise NotImplementedError("it has kernels of its own, which only torch.compile can capture")
        output = InstructionTranslator.current_tx().output
        if guards.show_cached_function(output):
            raise NotImplementedError("it calls a cached function, whose cache TorchDynamo would ignore")
        guards.drop_hooks_of_parts(output)
        chains = rewrite(module)
        for node in module.graph.find_nodes(op="call_function", target=strides.ANY_STRIDES):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
        self._capture.chains = {name: chain.kinds for chain in chains for name in chain.modules}
        names = map(_work_of, module.graph.nodes)
        self._capture.left = list(dict.fromkeys(name for name in names if name not in _NOT_WORK))
        return as_function(module, chains)


def as_function(module: GraphModule, chains: Sequence[Chain]) -> Callable[..., Any]:
    """The rewritten graph, to be run eagerly behind Dynamo's guards."""
    for chain in chains:
        if chain.node.graph is module.graph:
            chain.node.target = fixed_call()
    module.recompile()
    return module.forward
