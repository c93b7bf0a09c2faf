#!/usr/bin/env bash
# Checks the Python's format, style and types.
set -euo pipefail
cd "$(dirname "$0")/.."

python=build/deps/venv/bin/python
$python -m ruff check --quiet
$python -m ruff format --check --quiet
$python -m mypy
$python -m mypy --config-file python/mypy.ini
