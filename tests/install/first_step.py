"""One FP8 training step through an installed package, on the GPU if it has kernels for one."""

import subprocess
import sys
from pathlib import Path

import torch

import fuse8.torch

assert Path(fuse8.__file__).is_relative_to(sys.prefix), f"{fuse8.__file__} is not the installed package"
overlay = subprocess.check_output([sys.executable, "-m", "fuse8", "overlay"], text=True).strip()
subprocess.run(["true"], env={"LD_PRELOAD": overlay, "PATH": "/usr/bin:/bin"}, check=True)
assert Path(overlay).is_file()

device = "cuda" if torch.cuda.is_available() and fuse8._core.can_run_on(0) else "cpu"
torch.manual_seed(0)
plain = torch.nn.Sequential(torch.nn.LayerNorm(256), torch.nn.Linear(256, 512), torch.nn.Linear(512, 256))
plain.to(device)
x = torch.randn(128, 256, device=device, requires_grad=True)
(expected,) = torch.autograd.grad(plain(x).square().sum(), x)
(actual,) = torch.autograd.grad(fuse8.torch.convert(plain)(x).square().sum(), x)
error = float((actual - expected).norm() / expected.norm())
assert 1e-3 < error < 0.15, f"the gradient is {error} off, which is not FP8's error"
print(f"fuse8 {fuse8.__version__} on {device}: the gradient is {error:.3f} off")
