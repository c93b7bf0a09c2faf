"""Under `torch.compile`: rewrites the graph, and runs it as it is if nothing is left to compile."""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Node

from fuse8.torch._capture import capture, nodes
from fuse8.torch._capture.rewrite import rewrite

_NOT_GENERATED = nodes.LAYOUTS | {"scaled_dot_product_attention"}
_CUSTOM_PASSES = (
    "pre_grad_custom",
    "joint_custom_pre",
    "joint_custom_post",
    "post_grad_custom_pre",
    "post_grad_custom_post",
)


def _is_default_inductor(backend: Any) -> bool:
    """Any other back end or setting was chosen for more than its kernels."""
    return (
        getattr(backend, "__name__", "") == "inductor"
        and getattr(backend, "config", None) == {}
        and not any(getattr(inductor_config, f"{name}_pass") for name in _CUSTOM_PASSES)
        and not inductor_config.triton.cudagraphs
        and autograd_config.activation_memory_budget == 1
    )


def _is_attention_restricted() -> bool:
    """A compiled graph keeps that choice, also for a checkpoint's recomputation outside `sdpa_kernel`."""
    cuda = torch.backends.cuda
    kernels = (
        cuda.flash_sdp_enabled,
        cuda.mem_efficient_sdp_enabled,
        cuda.math_sdp_enabled,
        cuda.cudnn_sdp_enabled,
    )
    return not all(is_enabled() for is_enabled in kernels)  # type: ignore[no-untyped-call]


def _needs_no_kernel(node: Node) -> bool:
    """Whether it is fuse8's own, attention, a change of layout or arithmetic on sizes."""
    return (
        node.op in ("placeholder", "output")
        or nodes.name_of(node) in _NOT_GENERATED
        or isinstance(nodes.example(node), (int, torch.SymInt, torch.Size))
        or (getattr(node.target, "__module__", None) or "").startswith("fuse8.")
    )


class _Rewriting:
    """A user's back end, behind the rewriting."""

    def __init__(self, backend: Any, may_skip: bool) -> None:
        self._backend, self._may_skip = backend, may_skip

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __call__(self, module: GraphModule, inputs: Any) -> Any:
        chains = rewrite(module)
        # Inductor would launch the same kernels, and its wrappers would only add to the host's time.
        if chains and self._may_skip and all(map(_needs_no_kernel, module.graph.nodes)):
            return capture.as_function(module, chains)
        return self._backend(module, inputs)


def rewrite_current_graph() -> None:
    """While Dynamo traces a block for `torch.compile`: has its graph rewritten before it is compiled."""
    output = InstructionTranslator.current_tx().output
    is_ours = output.root_tx.f_code.co_filename == capture.__file__
    if not is_ours and not output.export and not isinstance(output.compiler_fn, _Rewriting):
        may_skip = _is_default_inductor(output.compiler_fn) and not (
            getattr(output, "package", None) is not None  # It is to be saved.
            or torch._C._are_functorch_transforms_active()
            or _is_attention_restricted()
        )
        output.compiler_fn = _Rewriting(output.compiler_fn, may_skip)
