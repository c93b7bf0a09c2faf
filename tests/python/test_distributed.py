"""DDP and FSDP2: two processes over gloo, and one over NCCL. Each runs torch_ranks.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch_ranks
from torch_support import needs_cuda


@pytest.fixture(scope="module", params=[("gloo", 2), pytest.param(("nccl", 1), marks=needs_cuda)], ids=str)
def outcomes(request, tmp_path_factory):
    """Starting the ranks takes longer than all the cases, so one start serves them all."""
    (backend, size), folder = request.param, tmp_path_factory.mktemp("ranks")
    command = [sys.executable, torch_ranks.__file__, backend, str(size)]
    ranks = [subprocess.Popen([*command, str(rank), str(folder)]) for rank in range(size)]
    try:
        codes = [rank.wait(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0] * size
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize("case", torch_ranks.CASES)
def test_ranks(case, outcomes):
    for outcome in outcomes:
        assert outcome[case] == "passed", outcome[case]
