import pytest
import torch
import torch_reference as ref
from torch_support import E4M3, E5M2, assert_same, error, needs_cuda, raw

import fuse8.torch as f8
from fuse8.torch._tensor import SCALINGS


def cast_for(scaling, device, **options):
    scale = torch.tensor(37.0, device=device) if scaling == "delayed" else None
    return f8.Cast(scaling, scale=scale, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_quantize_gives_the_reference_codes(scaling, fp8, dtype, device):
    x = (torch.randn(3, 50, 264) * torch.logspace(-2, 1, 264)).to(device, dtype)
    cast = cast_for(scaling, device, dtype=fp8, columnwise=True)
    q = f8.quantize(x, cast)
    matrix = x.flatten(0, 1)
    codes, values = ref.quantized(matrix, scaling, fp8, scale=cast.scale)
    assert q.rowwise.dtype == fp8 and q.rowwise.device == x.device
    assert_same(raw(q.rowwise), raw(codes).view(x.shape))
    assert error(f8.dequantize(q), values.view(x.shape)) < 1e-6

    codes, values = ref.quantized(matrix.T, scaling, fp8, scale=cast.scale)
    assert_same(raw(q.columnwise), raw(codes).T if scaling.startswith("mx") else raw(codes))
    alone = f8.quantize(x, cast_for(scaling, device, dtype=fp8, rowwise=False, columnwise=True))
    assert alone.rowwise is None and alone.rowwise_scale_inv is None
    assert error(f8.dequantize(alone), values.T) < 1e-6
    if scaling in ("current", "delayed"):
        assert_same(q.amax, x.abs().max().float())
    else:
        assert q.amax is None


def test_scale_options(device):
    x = torch.tensor([[3.0, -1.0]], device=device)
    assert f8.quantize(x, f8.Cast(power_of_two=True)).rowwise_scale_inv == 1 / 128
    assert f8.quantize(x, f8.Cast(amax_epsilon=896.0)).rowwise_scale_inv == 2
    assert f8.quantize(x, f8.Cast(amax=torch.tensor(7.0, device=device))).rowwise.tolist() == [[192, -64]]


def test_swizzled_scales(device):
    x = torch.randn(256, 256, device=device) * torch.logspace(-8, 8, 256, device=device)[:, None]
    compact, swizzled = (f8.quantize(x, f8.Cast("mxfp8", swizzled=s)) for s in (False, True))
    assert compact.rowwise_scale_inv.dtype == torch.float8_e8m0fnu
    tiles = raw(compact.rowwise_scale_inv).view(2, 4, 32, 2, 4).permute(0, 3, 2, 1, 4)
    assert_same(raw(swizzled.rowwise_scale_inv).flatten(), tiles.flatten())
    assert_same(f8.dequantize(swizzled), f8.dequantize(compact))


@pytest.mark.parametrize(
    ("scaling", "block", "rowwise", "columnwise"),
    [
        ("current", None, (), ()),
        ("block", (1, 128), (6, 132), (2, 648)),
        ("block2d", (128, 128), (2, 8), (6, 4)),
        ("mxfp8", (1, 32), (256, 24), (8, 768)),
        ("mxfp8_2d", (32, 32), (256, 24), (8, 768)),
    ],
)
def test_formats_and_the_shapes_of_their_scales(scaling, block, rowwise, columnwise):
    cast = f8.Cast(scaling, dtype=E5M2, columnwise=True)
    q = f8.quantize(torch.randn(130, 645), cast)
    assert q.format == cast.format == f8.Format(E5M2, block, q.rowwise_scale_inv.dtype)
    assert (q.rowwise_scale_inv.shape, q.columnwise_scale_inv.shape) == (rowwise, columnwise)


def test_quantize_dbias(device):
    x = torch.randn(2, 70, 33, device=device)
    q, dbias = f8.quantize_dbias(x)
    assert_same(raw(q.rowwise).flatten(0, 1), raw(ref.quantized(x.flatten(0, 1), "current")[0]))
    assert error(dbias, x.double().sum((0, 1))) < 1e-6


@pytest.mark.parametrize("scaling", [*SCALINGS, "from_amax"])
def test_quantize_many(scaling, device):
    xs = [torch.randn(rows, 40, device=device) for rows in (128, 3, 0, 200)]
    given = torch.tensor([7.0, 0, 14, 0, 28, 0, 56, 0], device=device)[::2]
    cast = {"delayed": f8.Cast("delayed", scale=given), "from_amax": f8.Cast(amax=given)}.get(
        scaling, scaling
    )
    scales = {"delayed": given, "from_amax": torch.tensor([64.0, 32, 16, 8])}.get(scaling, [None] * 4)
    for x, q, scale in zip(xs, f8.quantize_many(xs, cast), scales, strict=True):
        assert error(f8.dequantize(q), ref.quantized(x, scaling, scale=scale)[1]) < 1e-6
    assert f8.quantize_many([]) == []


@pytest.mark.parametrize("name", ref.ACTIVATIONS)
def test_activations(name, device):
    x = torch.randn(2, 9, 40, device=device)
    wide = x.double().requires_grad_()
    y = ref.activation(name, wide)
    dy = torch.randn(y.shape, device=device)
    (dx,) = torch.autograd.grad(y, wide, dy.double())
    for given in [x, tuple(half.clone() for half in x.chunk(2, -1))] if name in ref.GATED else [x]:
        assert error(f8.activate(given, name), y) < 1e-5
        assert error(f8.activate_backward(dy, given, name), dx) < 1e-5
        assert error(f8.dequantize(f8.activate(given, name, "block")), y) < 0.04
        q, dbias = f8.activate_backward_dbias(dy, given, name, f8.Cast(dtype=E5M2))
        assert error(f8.dequantize(q), dx) < 0.08 and error(dbias, dx.sum((0, 1))) < 1e-5
    assert f8.activate(x, name, torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norms(kind, zero_centered, device):
    x, residual, dy, add = torch.randn(4, 3, 5, 77, device=device)
    weight, bias = torch.randn(2, 77, device=device)
    wide = [t.double().requires_grad_() for t in (x + residual, weight, bias)]
    if kind == "rms":
        bias, wide = None, wide[:2]
    y = ref.norm(kind, wide[0], wide[1] + zero_centered, *wide[2:], eps=0.1)
    expected = torch.autograd.grad(y, wide, dy.double())

    options = {"norm": kind, "eps": 0.1, "zero_centered": zero_centered, "residual": residual}
    result = f8.norm_forward(x, weight, bias, **options)
    assert_same(result.sum, x + residual)
    assert error(result.output, y) < 1e-6
    assert error(f8.dequantize(f8.norm_forward(x, weight, bias, cast="mxfp8", **options).output), y) < 0.04
    dx, dweight, dbias = f8.norm_backward(
        dy, result.sum, weight, result.mu, result.rsigma, zero_centered=zero_centered, add=add
    )
    assert error(dx, expected[0] + add) < 1e-5 and error(dweight, expected[1]) < 1e-5
    if kind == "layer":
        assert error(dbias, expected[2]) < 1e-5
    else:
        assert dbias is None and result.mu is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, E5M2, torch.uint8])
def test_transposes(dtype, device):
    x = (100 * torch.rand(3, 5, 7)).to(dtype)
    assert_same(raw(f8.transpose(x.to(device))), raw(x.flatten(0, 1).T.contiguous()))
    assert_same(raw(f8.swap_first_dims(x.to(device))), raw(x.transpose(0, 1).contiguous()))
    assert_same(raw(f8.swap_first_dims(x[0].to(device))), raw(x[0].T.contiguous()))


def test_transpose_dbias(device):
    x = torch.randn(33, 17).to(E4M3)
    out, dbias = f8.transpose_dbias(x.to(device), torch.tensor(0.5, device=device))
    assert_same(raw(out), raw(x).T)
    assert error(dbias, 0.5 * x.double().sum(0)) < 1e-6


def test_steps_between_casts(device):
    assert f8.compute_amax(torch.tensor([1.0, float("nan"), -5.0], device=device)) == 5
    amax = torch.tensor([7.0, 0.0, 3.0], device=device)
    assert f8.compute_scale(amax, E5M2, power_of_two=True).tolist() == [8192, 1, 16384]
    history = torch.tensor([[1.0, 0.0], [7.0, 0.0], [2.0, 0.0]], device=device)
    scale = torch.tensor([5.0, 5.0], device=device)
    new_history, new_scale = f8.update_delayed_scales(history, scale, margin=1)
    assert new_history[:, 0].tolist() == [0, 2, 1] and new_scale.tolist() == [32, 5]
    assert f8.update_delayed_scales(history, scale, amax="most_recent")[1].tolist() == [448, 5]
    assert history[:, 0].tolist() == [1, 7, 2] and scale.tolist() == [5, 5]


def test_records_nothing_for_autograd(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    assert not f8.activate(x.T, "gelu").requires_grad
    assert not f8.quantize(x).rowwise.requires_grad


@needs_cuda
def test_runs_on_the_current_stream():
    x = torch.zeros(64, 64, device="cuda")
    assert f8.compute_amax(x) == 0
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(3)
        assert f8.compute_amax(x) == 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensor_s_device():
    amax = f8.compute_amax(torch.full((8, 8), 3.0, device="cuda:1"))
    assert amax == 3 and amax.device.index == 1 and torch.cuda.current_device() == 0
