#!/usr/bin/env bash
# Installs fuse8 in each way that the README names, outside the checkout, and runs it there.
# Usage: run.sh BUILD [WAY...], with a finished build folder. The ways that compile again do so from the last
# commit, and for the CPU alone unless FUSE8_CUDA=ON.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
build=$(cd "$1" && pwd)
shift
cuda=${FUSE8_CUDA:-OFF}
python=${PYTHON:-$root/build/deps/venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

build_consumer() {
  cp "$root"/tests/install/CMakeLists.txt "$root"/examples/{first_steps,te_structs}.cpp .
  cmake -S . -B build -G Ninja "$@" >/dev/null
  cmake --build build -j "$(nproc)" --target first_steps te_structs
  build/first_steps
  build/te_structs
}

way_installed() {
  cmake --install "$build" --prefix first_place >/dev/null
  mv first_place prefix
  prefix/bin/fuse8 demo
  build_consumer -DCMAKE_PREFIX_PATH="$PWD/prefix"

  PKG_CONFIG_PATH=$(dirname "$(find "$PWD/prefix" -name fuse8_nvte.pc)")
  export PKG_CONFIG_PATH
  read -ra flags < <(pkg-config --cflags --libs fuse8_nvte)
  cc -std=c11 "$root/examples/from_c.c" "${flags[@]}" -o from_c
  LD_LIBRARY_PATH=$(pkg-config --variable=libdir fuse8_nvte) ./from_c
}

way_fetched() {
  build_consumer -DFUSE8_GIT_URL="file://$root" -DFUSE8_GIT_TAG="$(git -C "$root" rev-parse HEAD)" -DFUSE8_CUDA="$cuda"
}

# A fresh environment, which borrows PyTorch and its needs rather than fetch gigabytes again.
pip_install() {
  "$python" -m venv venv
  venv/bin/pip install --quiet --disable-pip-version-check "$1"
  venv/bin/python -c 'import fuse8'
  "$python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
    >"$(venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
  venv/bin/python "$root/tests/install/first_step.py"
}

package() {
  git clone --quiet "$root" source
  "$python" -m build "$1" --outdir . source >build.log 2>&1 || { cat build.log && false; }
}

way_wheel() {
  package --wheel
  # What the README says of a wheel from Debian 12.
  if [[ $(getconf GNU_LIBC_VERSION) == 'glibc 2.36' ]]; then
    "$python" -m zipfile --extract ./*.whl unpacked
    needed=$(objdump -T unpacked/fuse8/*.so* | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
    [[ $needed == GLIBC_2.34 ]] || { echo "install: the wheel needs $needed" >&2 && false; }
  fi
  pip_install ./*.whl
}

way_sdist() {
  package --sdist
  pip_install ./*.tar.gz
}

way_git() { pip_install "git+file://$root"; }

export CMAKE_ARGS=-DFUSE8_CUDA=$cuda CMAKE_BUILD_PARALLEL_LEVEL
CMAKE_BUILD_PARALLEL_LEVEL=$(nproc)
(($# > 0)) || set -- installed fetched wheel sdist git
for way; do
  echo "install: $way"
  mkdir "$way"
  (cd "$way"; "way_$way")
done
echo "install: all passed"
