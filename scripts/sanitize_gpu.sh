#!/usr/bin/env bash
# Runs the pass over every kernel under compute-sanitizer. Usage: sanitize_gpu.sh TEST_PROGRAM
set -euo pipefail

failed=()
for tool in memcheck racecheck initcheck synccheck; do
  echo "sanitize: $tool"
  report=$(compute-sanitizer --tool $tool --error-exitcode 1 --show-backtrace device --print-limit 20 \
    "$1" --gtest_filter='EveryKernel.*/cuda' --gtest_brief=1) || failed+=("$tool")
  echo "$report"
  if [[ $report == *SKIPPED* ]]; then
    echo "sanitize: the tests were skipped, since they need a GPU" >&2
    exit 1
  fi
done
if ((${#failed[@]} > 0)); then
  echo "sanitize: faults under ${failed[*]}" >&2
  exit 1
fi
