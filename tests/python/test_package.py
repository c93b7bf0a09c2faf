import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fuse8
import fuse8.torch as f8

PAGES = {path.name: path.read_text() for path in (Path(__file__).parents[2] / "docs").glob("pytorch*.md")}
SAMPLES = {name: re.findall(r"```python\n(.*?)```", page, re.DOTALL) for name, page in PAGES.items()}


def python(*arguments):
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=hidden, check=False
    )


def test_imports_without_torch_or_a_gpu():
    result = python("-c", "import sys; sys.modules['torch'] = None; import fuse8; print(fuse8.__version__)")
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", result.stdout), result.stderr


def test_pytorch_loads_before_the_extension():
    """The first to load picks the process's libstdc++, and conda's PyTorch needs its own."""
    script = "import sys, fuse8.torch; print(*(m for m in sys.modules if m in ('torch._C', 'fuse8._core')))"
    result = python("-c", script)
    assert result.stdout == "torch._C fuse8._core\n", result.stderr


def test_does_not_import_transformers():
    result = python("-c", "import sys, fuse8.torch; print('transformers' in sys.modules)")
    assert result.stdout == "False\n", result.stderr


def test_prints_the_overlay():
    path = Path(python("-m", "fuse8", "overlay").stdout.strip())
    assert path.is_absolute() and path.name == "libfuse8_overlay.so"
    assert path.read_bytes()[:4] == b"\x7fELF"


def test_refuses_other_commands():
    result = python("-m", "fuse8", "underlay")
    assert result.returncode == 2 and "overlay" in result.stderr


def test_ships_type_hints():
    assert Path(fuse8.__file__).with_name("py.typed").exists()


def test_public_names_are_listed_and_documented():
    assert sorted(name for name in vars(f8) if not name.startswith("_")) == sorted(f8.__all__)
    for name in f8.__all__:
        assert getattr(f8, name).__doc__, name
        assert f"`{name}" in PAGES["pytorch-reference.md"], name


@pytest.mark.parametrize(
    ("page", "index"), [(page, k) for page in sorted(PAGES) for k in range(len(SAMPLES[page]))]
)
def test_samples_in_the_manual(page, index, tmp_path, monkeypatch):
    """Each runs after its page's first, which has the imports, and ends in assertions of its own."""
    samples = SAMPLES[page]
    if "export_fp8" in samples[index]:
        pytest.importorskip("transformers.core_model_loading", reason="it needs transformers 5")
    monkeypatch.chdir(tmp_path)
    assert "assert " in samples[index]
    exec(samples[0] + (samples[index] if index else ""), {})


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_page_s_samples_run_in_order(page, tmp_path, monkeypatch):
    pytest.importorskip("transformers.core_model_loading", reason="the export needs transformers 5")
    monkeypatch.chdir(tmp_path)
    assert SAMPLES[page]
    exec("".join(SAMPLES[page]), {})
