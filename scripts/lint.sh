#!/usr/bin/env bash
# Checks the format of all sources and the Python's types, and runs clang-tidy on the host C and C++ (or on the files given).
# The versions are fixed, since each release formats a little differently.
set -euo pipefail
cd "$(dirname "$0")/.."

git ls-files -z '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format-14 --dry-run --Werror

scripts/lint_python.sh

# A build tree of its own, because clang cannot read GCC's precompiled headers.
cmake --preset release -B build/lint -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DFUSE8_WERROR=OFF \
  -DFUSE8_BUILD_PYTHON=ON -DPython_EXECUTABLE="$PWD/build/deps/venv/bin/python" >/dev/null

if (($# > 0)); then
  printf '%s\0' "$@"
else
  git ls-files -z '*.c' '*.cpp'
fi | xargs -0 -n 1 -P "$(nproc)" clang-tidy-14 -p build/lint --quiet 2> >(grep -v 'warnings\? generated' >&2)
echo "lint: clean"
