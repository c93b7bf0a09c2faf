"""Every test that takes `device` runs on the CPU, and on CUDA where there is a GPU."""

import pytest
import torch
from torch_support import RECIPES, needs_cuda, usable


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(params=RECIPES)
def recipe(request, device):
    return usable(request.param, device)


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
