"""The arguments of PyTorch's scaled products, checked on the CPU against the rules for CUDA."""

import pytest
import torch
import torch_reference as ref
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch_support import E4M3, E5M2, RECIPES, error, needs_cuda, step

import fuse8.torch as f8
from fuse8.torch import _prepared, _product, _stage


def check_as_on_cuda(function, *args, **kwargs):
    """PyTorch's own checks of shapes and strides, which fake CUDA tensors go through without a GPU."""
    with FakeTensorMode():
        args, kwargs = tree_map_only(
            torch.Tensor,
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda"),
            (args, kwargs),
        )
        function(*args, **kwargs)


def unswizzled(scales, rows, depth):
    tiles = scales.view(torch.uint8).view(rows // 128, depth // 128, 32, 4, 4)
    return torch.exp2(tiles.permute(0, 3, 2, 1, 4).reshape(rows, -1).double() - 127).repeat_interleave(32, 1)


@pytest.fixture
def products(monkeypatch):
    """Sends the CPU down the CUDA path, into products that read their scales as cuBLASLt does."""
    calls, scaled_mm, scaled_mm_v2 = [], torch._scaled_mm, getattr(F, "scaled_mm", None)

    def multiply(a, b, scales, bias, dtype, fast):
        assert a.is_contiguous() and b.T.is_contiguous() and a.shape[1] % 16 == 0 and b.shape[1] % 16 == 0
        assert (a.dtype, b.dtype) != (E5M2, E5M2) and a.numel() and b.numel()
        assert bias is None or (bias.dtype == dtype != torch.float32 and bias.shape == b.shape[1:])
        assert bias is None or (bias.is_contiguous() and bias.data_ptr() % 16 == 0)
        calls.append(fast)
        y = (a.double() * scales[0]) @ (b.T.double() * scales[1]).T
        return (y if bias is None else y + bias).to(dtype)

    def first_version(a, b, scale_a, scale_b, bias, scale_result, dtype, fast):
        check_as_on_cuda(scaled_mm, a, b, scale_a, scale_b, bias, scale_result, dtype, fast)
        assert scale_a.data_ptr() % 16 == scale_b.data_ptr() % 16 == 0
        if scale_a.dtype == torch.float8_e8m0fnu:
            assert not fast
            scale_a, scale_b = unswizzled(scale_a, *a.shape), unswizzled(scale_b, *b.T.shape)
        return multiply(a, b, (scale_a, scale_b), bias, dtype, fast)

    def second_version(a, b, scale_a, kind_a, scale_b, kind_b, *, bias, output_dtype):
        check_as_on_cuda(
            scaled_mm_v2, a, b, scale_a, kind_a, scale_b, kind_b, bias=bias, output_dtype=output_dtype
        )
        assert a.dtype == b.dtype == E4M3 and a.shape[0] % 4 == 0
        if kind_b == F.ScalingType.BlockWise128x128:
            scale_b = scale_b[: a.shape[1] // 128].T.repeat_interleave(128, 0)
        return multiply(
            a, b, [s.repeat_interleave(128, 1) for s in (scale_a, scale_b)], bias, output_dtype, False
        )

    monkeypatch.setattr(_prepared, "_entries", {})
    monkeypatch.setattr(_stage, "is_emulated", lambda *arguments: False)
    monkeypatch.setattr(torch, "_scaled_mm", first_version)
    if scaled_mm_v2 is not None:
        monkeypatch.setattr(F, "scaled_mm", second_version)
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 8, 3), (50, 712, 136), (256, 640, 384)])
@pytest.mark.parametrize("name", RECIPES)
def test_operands_suit_cublaslt(name, tokens, inputs, outputs, dtype, products):
    if name == "block" and not hasattr(F, "scaled_mm"):
        pytest.skip("this PyTorch has no block-scaled product")
    layer = f8.Linear(inputs, outputs, recipe=name, dtype=dtype)
    layer.weight.data *= torch.logspace(-1, 1, inputs) * torch.logspace(1, -1, outputs)[:, None]
    layer.bias.data = torch.randn(outputs + 1, dtype=dtype)[1:]
    x = (torch.randn(tokens, inputs) * torch.logspace(1, -1, inputs)).to(dtype)
    dy = (torch.randn(tokens, outputs) * torch.logspace(-1, 1, tokens)[:, None]).to(dtype)
    results = step(layer, x, dy)
    for key, expected in ref.layer_step(layer, name, x, dy).items():
        assert error(results[key], expected) < (1e-5 if dtype == torch.float32 else 5e-3), key
    assert products == [name in ("current", "delayed"), False, False]


@pytest.mark.parametrize(
    ("name", "capability", "need"),
    [
        ("mxfp8", (9, 0), "compute capability 10.0 or more"),
        ("current", (8, 0), "compute capability 8.9 or more"),
        ("block", (10, 0), "compute capability 9.0"),
        ("block", (9, 0), "torch.nn.functional.scaled_mm"),
    ],
)
def test_missing_products(name, capability, need, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.delattr(F, "scaled_mm", raising=False)
    is_emulated, gpu = _product.is_emulated.__wrapped__, torch.device("cuda:0")
    with pytest.raises(
        NotImplementedError, match=f"for the '{name}' recipe, which needs {need}.*emulate=True"
    ):
        is_emulated("Linear", name, False, gpu)
    assert is_emulated("Linear", name, True, gpu)
    assert capability < (8, 9) or not is_emulated("Linear", "delayed", False, gpu)


@needs_cuda
def test_mxfp8_before_blackwell():
    if torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("this GPU has the product")
    with pytest.raises(NotImplementedError, match=r"no matrix product for the 'mxfp8' recipe.*emulate=True"):
        f8.Linear(32, 32, recipe="mxfp8", device="cuda")(torch.ones(32, 32, device="cuda"))
