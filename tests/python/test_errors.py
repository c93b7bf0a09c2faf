"""Bad input gets a message with the operation, the argument, what arrived and what is needed."""

import dataclasses

import pytest
import torch
from torch_support import needs_cuda

import fuse8.torch as f8

X = torch.ones(4, 8)
ROW, STATS = torch.ones(8), torch.ones(4)


def replaced(module, name, value):
    owner, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(owner), leaf, torch.nn.Parameter(value))
    return module


def short_scales():
    q = f8.quantize(X, "block")
    return dataclasses.replace(q, rowwise_scale_inv=q.rowwise_scale_inv[:, :2])


BAD_VALUES = {
    r"quantize: x is torch.float64, but it must be torch.float32": lambda: f8.quantize(X.double()),
    r"quantize: x has no dimensions": lambda: f8.quantize(X[0, 0]),
    r"Cast: scaling is 'row', but it must be 'current', ": lambda: f8.quantize(X, "row"),
    r"Cast: scale is None, but 'delayed'": lambda: f8.quantize(X, "delayed"),
    r"Cast: dtype is torch.float16": lambda: f8.Cast(dtype=torch.float16),
    r"Cast: rowwise and columnwise are both False": lambda: f8.Cast(rowwise=False),
    r"Cast: swizzled is set and scaling is 'block'": lambda: f8.Cast("block", swizzled=True),
    r"amax_epsilon is -1": lambda: f8.quantize(X, f8.Cast(amax_epsilon=-1)),
    r"cast.scale has 8 elements, but it needs 1": lambda: f8.quantize(X, f8.Cast("delayed", scale=ROW)),
    r"cast.amax is torch.float16": lambda: f8.quantize(X, f8.Cast(amax=ROW[0].half())),
    r"cast.amax is on meta, but it must be on cpu": lambda: f8.quantize(X, f8.Cast(amax=ROW[0].to("meta"))),
    r"cast.amax has 1 elements, but it needs 2": lambda: f8.quantize_many([X, X], f8.Cast(amax=ROW[0])),
    r"quantize_many: xs\[1\] is torch.float16": lambda: f8.quantize_many([X, X.half()]),
    r"rowwise_scale_inv has shape \[1, 2\], but it needs \[1, 4\]": lambda: f8.dequantize(short_scales()),
    r"dequantize: q lacks data": lambda: f8.dequantize(f8.Quantized(scaling="current")),
    r"activate: activation is 'tanh'": lambda: f8.activate(X, "tanh"),
    r"activate: x has 7 columns, but 'swiglu' needs an even": lambda: f8.activate(X[:, :7], "swiglu"),
    r"activate: x is a pair and activation is 'gelu'": lambda: f8.activate((X, X), "gelu"),
    r"activate: the output's dtype is torch.float64": lambda: f8.activate(X, "gelu", torch.float64),
    r"grad has shape \[4, 8\], but it needs \[4, 4\]": lambda: f8.activate_backward(X, X, "geglu"),
    r"norm_forward: weight has shape \[4\], but it needs \[8\]": lambda: f8.norm_forward(X, STATS),
    r"norm_forward: bias is given and norm is 'rms'": lambda: f8.norm_forward(X, ROW, ROW, norm="rms"),
    r"norm_forward: residual has shape \[8\]": lambda: f8.norm_forward(X, ROW, residual=ROW),
    r"norm_backward: rsigma has shape \[8\], but it needs \[4\]": lambda: f8.norm_backward(
        X, X, ROW, None, ROW
    ),
    r"transpose: x is torch.int64": lambda: f8.transpose(X.long()),
    r"swap_first_dims: x has shape \[8\]": lambda: f8.swap_first_dims(ROW),
    r"update_delayed_scales: scale has shape \[4\]": lambda: f8.update_delayed_scales(X, STATS),
    r"Linear: recipe is 'fp4', but it must be 'speculative', 'current'": lambda: f8.Linear(
        8, 8, recipe="fp4"
    ),
    r"Linear: the input has shape \[4, 8\], but its last dimension must be 9": lambda: f8.Linear(9, 8)(X),
    r"Linear: the input is torch.int64": lambda: f8.Linear(8, 8)(X.long()),
    r"Linear: step 0's weight is on meta, but it must be on cpu": lambda: f8.Linear(8, 8, device="meta")(X),
    r"Linear: step 0's bias is \[1, 4\], but it must be \[1, 8\]": lambda: replaced(
        f8.Linear(8, 8), "bias", STATS
    )(X),
    r"LayerNormLinear: norm is 'batch'": lambda: f8.LayerNormLinear(8, 8, norm="batch"),
    r"LayerNormMLP: activation is 'tanh'": lambda: f8.LayerNormMLP(8, 8, "tanh"),
    r"step 3's weight is \[4, 8\], but it must be \[4, 16\]": lambda: replaced(
        f8.LayerNormMLP(8, 16), "fc2.weight", X
    )(X),
    r"step 0's gamma is \[1, 4\]": lambda: replaced(f8.LayerNormMLP(8, 8), "norm.weight", STATS)(X),
    r"RMSNorm: the input has shape \[4, 8\], but it must end in \[4\]": lambda: f8.RMSNorm(4)(X),
    r"LayerNorm: step 0's gamma is on meta": lambda: f8.LayerNorm(8, device="meta")(X),
    r"DelayedScaling: history_length is 0": lambda: f8.DelayedScaling(history_length=0),
    r"DelayedScaling: amax is 'mean'": lambda: f8.DelayedScaling(amax="mean"),
    r"DelayedScaling: margin is nan": lambda: f8.DelayedScaling(margin=float("nan")),
    r"DelayedScaling: margin is 256, but it must be from -16 to 16": lambda: f8.DelayedScaling(margin=256),
    r"LayerNormMLP: activation is \['gelu'\]": lambda: f8.LayerNormMLP(8, 8, ["gelu"]),
    r"Linear: step 0's weight has 3 dimensions": lambda: replaced(f8.Linear(8, 8), "weight", X[None])(X),
    r"CurrentScaling: grad_dtype is torch.float16": lambda: f8.CurrentScaling(grad_dtype=torch.float16),
}
BAD_TYPES = {
    r"quantize: cast is None": lambda: f8.quantize(X, None),
    r"Linear: recipe is <class": lambda: f8.Linear(8, 8, recipe=f8.BlockScaling),
    r"DelayedScaling: group is 'world'": lambda: f8.DelayedScaling(group="world"),
    r"Linear: bias is 'delayed', but it must be True or False": lambda: f8.Linear(32, 32, "delayed"),
    r"LayerNormLinear: bias is BlockScaling": lambda: f8.LayerNormLinear(32, 32, f8.BlockScaling()),
    r"activate_backward: grad is None, but it must be a tensor": lambda: f8.activate_backward(
        None, X, "gelu"
    ),
    r"activate_backward_dbias: grad is None": lambda: f8.activate_backward_dbias(None, X, "gelu"),
    r"Cast: scale is a float": lambda: f8.Cast("delayed", scale=2.0),
    r"quantize_many: xs\[1\] is a list": lambda: f8.quantize_many([X, [1.0]]),
    r"report: model is a str": lambda: f8.report("llama"),
    r"revert: model is a dict": lambda: f8.revert({}),
    r"convert: model is a dict": lambda: f8.convert({}),
    r"convert: filter is \['fc'\]": lambda: f8.convert(torch.nn.Linear(8, 8), filter=["fc"]),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_message(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message):
        (BAD_VALUES | BAD_TYPES)[message]()


@pytest.mark.parametrize("layer", [f8.Linear(8, 8), f8.LayerNorm(8)], ids=["Linear", "LayerNorm"])
def test_second_derivatives_are_refused(layer):
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True, but it has no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


@needs_cuda
def test_cpu_parameters_with_a_cuda_input():
    for layer in (f8.Linear(8, 8), f8.RMSNorm(8)):
        with pytest.raises(ValueError, match=r"(weight|gamma) is on cpu, but it must be on cuda:0"):
            layer(X.cuda())


def test_arguments_of_the_wrong_kind():
    with pytest.raises(TypeError, match="dequantize: q is a Tensor"):
        f8.dequantize(torch.ones(2, 2))
    with pytest.raises(ValueError, match="activate: x has 1 parts"):
        f8.activate((torch.ones(2, 2),), "swiglu")


CALLS = {
    "quantize": (f8.quantize, X),
    "quantize_dbias": (f8.quantize_dbias, X),
    "activate": (lambda x: f8.activate(x, "gelu"), X),
    "activate_backward": (lambda grad, x: f8.activate_backward(grad, x, "gelu"), X, X),
    "norm_forward": (f8.norm_forward, X, ROW, ROW),
    "norm_backward": (f8.norm_backward, X, X, ROW, STATS, STATS),
    "transpose": (f8.transpose, X),
    "transpose_dbias": (f8.transpose_dbias, X.to(torch.float8_e4m3fn), ROW[0]),
    "swap_first_dims": (f8.swap_first_dims, X),
    "compute_amax": (f8.compute_amax, X),
    "compute_scale": (f8.compute_scale, ROW),
    "update_delayed_scales": (f8.update_delayed_scales, X, ROW),
    "Linear": (f8.Linear(8, 8), X),
    "LayerNorm": (f8.LayerNorm(8), X),
    "LayerNormMLP": (f8.LayerNormMLP(8, 8), X),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_list_for_a_tensor(name):
    function, *arguments = CALLS[name]
    function(*arguments)
    for k in range(len(arguments)):
        with pytest.raises(
            (TypeError, ValueError), match=rf"{name}: \w+ (is a list|has 3 parts), but it must be a tensor"
        ):
            function(*arguments[:k], [1.0, 2.0, 3.0], *arguments[k + 1 :])
