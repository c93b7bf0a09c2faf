"""Each registered operator passes opcheck, on the arguments that the public API really gives it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch_support import assert_same, compiled, fill_allocations, raw

import fuse8.torch as f8


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fuse8":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def norm_both_ways(x, kind):
    result = f8.norm_forward(x, x[0], norm=kind, residual=x, cast=f8.Cast("block", columnwise=True))
    f8.norm_backward(x, result.sum, x[0], result.mu, result.rsigma)


def layer_both_ways(layer, x):
    layer.to(x.device)(x.requires_grad_()).sum().backward()


def experts_both_ways(recipe, x):
    indices = torch.arange(12, device=x.device).view(6, 2) % 3
    f8.Experts(3, 24, 8, recipe=recipe).to(x.device)(x.requires_grad_(), indices, x[:, :2]).sum().backward()


USES = {
    "current": lambda x: f8.dequantize(f8.quantize(x, f8.Cast(columnwise=True))),
    "delayed": lambda x: f8.quantize_dbias(x, f8.Cast("delayed", scale=x.new_ones(1))),
    "block2d": lambda x: f8.dequantize(f8.quantize(x, f8.Cast("block2d", rowwise=False, columnwise=True))),
    "mxfp8": lambda x: f8.dequantize(f8.quantize(x, f8.Cast("mxfp8", columnwise=True))),
    "many": lambda x: f8.quantize_many([x, x[:3].clone()]),
    "activation": lambda x: f8.activate_backward_dbias(f8.activate(x, "swiglu"), x, "swiglu", "block"),
    "layer_norm": lambda x: norm_both_ways(x, "layer"),
    "rms_norm": lambda x: norm_both_ways(x, "rms"),
    "transposes": lambda x: f8.swap_first_dims(f8.transpose(x)),
    "fp8_transpose": lambda x: f8.transpose_dbias(x.to(torch.float8_e4m3fn), x.new_ones(())),
    "scales": lambda x: (f8.compute_scale(f8.compute_amax(x)), f8.update_delayed_scales(x.abs(), x[0].abs())),
    "linear": lambda x: layer_both_ways(f8.Linear(24, 10, recipe=f8.BlockScaling(emulate=True)), x),
    "mlp": lambda x: layer_both_ways(f8.LayerNormMLP(24, 10, "geglu", f8.CurrentScaling(emulate=True)), x),
    "experts": lambda x: experts_both_ways(f8.CurrentScaling(emulate=True), x),
    "contiguous": lambda x: torch.ops.fuse8.contiguous(x.requires_grad_().T),
    "plain_experts": lambda x: experts_both_ways("mxfp8", x),
    "delayed_mlp": lambda x: layer_both_ways(
        f8.LayerNormMLP(24, 10, "gelu", f8.DelayedScaling(emulate=True)), x
    ),
}


def calls_of(use, device):
    with Recorder() as recorder:
        use(torch.randn(6, 24, device=device))
    chain = torch.ops.fuse8.chain
    bare = {chain.default: chain.bare, chain.stateful: chain.stateful_bare}  # Only a compiler calls these.
    return recorder.calls + [(bare[op], arguments) for op, arguments in recorder.calls if op in bare]


@pytest.mark.parametrize("use", USES)
def test_opcheck(use, device, monkeypatch):
    # Recorded keys must still find their layers.
    monkeypatch.setattr("fuse8.torch._state.history._histories", {})
    # Results are compared whole, with the gaps in the saved block.
    fill_allocations(monkeypatch, 0)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    calls = calls_of(USES[use], device)
    assert calls
    for operator, arguments in calls:
        forward = "bare" not in operator.name() and operator.overloadpacket in [
            getattr(torch.ops.fuse8, n) for n in ("chain", "gather", "combine", "contiguous")
        ]
        arguments = tree_map_only(
            torch.Tensor,
            lambda t, grad=forward: t.detach().requires_grad_(grad and t.requires_grad),
            arguments,
        )
        with torch.set_grad_enabled(forward):
            assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_every_operator_is_checked():
    used = {operator.name() for use in USES.values() for operator, _ in calls_of(use, "cpu")}
    assert used == {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fuse8::")}


@pytest.mark.parametrize("scaling", ["current", "block", "mxfp8"])
def test_functions_compile(scaling, device):
    def function(x, weight):
        cast = f8.Cast(scaling, columnwise=True)
        normalized = f8.norm_forward(x, weight, cast=cast, norm="rms").output
        activated = f8.activate(f8.dequantize(normalized), "swiglu", cast)
        return activated, f8.dequantize(f8.quantize_many([x, x[1:]], scaling)[1])

    fast = compiled(function, device, dynamic=True)
    for rows in (5, 130):
        x, weight = torch.randn(rows, 48, device=device), torch.randn(48, device=device)
        (q, values), (expected_q, expected_values) = fast(x, weight), function(x, weight)
        assert_same(raw(q.columnwise), raw(expected_q.columnwise))
        assert_same((f8.dequantize(q), values), (f8.dequantize(expected_q), expected_values))
