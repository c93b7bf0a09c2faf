import pytest
import torch
from torch import nn
from torch_support import chains, compiled, error, randomize_norms, step

import fuse8.torch as f8

ARGUMENTS = [
    ("LayerNorm", 40, {}),
    ("LayerNorm", (5, 40), {"eps": 0.1}),
    ("LayerNorm", 40, {"bias": False}),
    ("LayerNorm", 40, {"elementwise_affine": False}),
    ("RMSNorm", 40, {"eps": 0.1}),
    ("RMSNorm", [5, 40], {"eps": 1e-6, "elementwise_affine": False}),
]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3), (torch.float64, 1e-12)]
)
@pytest.mark.parametrize(("name", "shape", "options"), ARGUMENTS)
def test_drop_in(name, shape, options, dtype, tolerance, device):
    theirs = randomize_norms(getattr(nn, name)(shape, **options)).to(dtype).double()
    ours = getattr(f8, name)(shape, **options, device=device, dtype=dtype)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert isinstance(ours, getattr(nn, name))
    x, dy = torch.randn(2, 3, 5, 40, dtype=dtype)
    expected = step(theirs, x.double(), dy.double())
    for key, value in step(ours, x.to(device), dy.to(device)).items():
        assert value.dtype == dtype and error(value, expected[key]) < tolerance, key
    assert chains(lambda: ours(x.to(device))) == ([] if dtype == torch.float64 else ["norm"])


def test_default_epsilon_of_rms_norm(device):
    x = 1e-4 * torch.randn(4, 16, device=device)
    assert error(f8.RMSNorm(16, device=device)(x), nn.RMSNorm(16, device=device)(x)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_pytorch_s_dtype(name, dtype, device):
    x = torch.randn(4, 16, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (getattr(library, name)(16, 1e-5, device=device)(x) for library in (f8, nn))
    assert ours.dtype == theirs.dtype and error(ours, theirs) < 5e-3


@pytest.mark.parametrize(("name", "shape", "options"), ARGUMENTS)
def test_compiles(name, shape, options, device):
    norm = randomize_norms(getattr(f8, name)(shape, **options, device=device))
    x, dy = torch.randn(2, 3, 5, 40, device=device)
    torch.testing.assert_close(step(norm, x, dy, compiled(norm, device)), step(norm, x, dy), rtol=0, atol=0)
