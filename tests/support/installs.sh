#!/usr/bin/env bash
# Installs oajax as newcomers do, and uses it from outside the checkout. The argument is a wheel.
set -euo pipefail
wheel=$(realpath "$1")
checkout=$(realpath "$(dirname "$0")/../..")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
export JAX_PLATFORMS=cpu OAJAX_CACHE_DIR="$folder/kernels"
python3 -m venv .
install() { bin/pip install --quiet --no-compile "$@"; }
expect() { bin/python "$checkout/tests/support/lower_for_cuda.py" "$@"; }

echo "The wheel, with no compiler, under CUDA 12"
[[ $wheel == *manylinux* ]]
CXX=false install "$wheel[demo,nvrtc12]"
bin/oajax demo --steps 10
expect kernels "NVRTC 12.9"

echo "A git URL, under the oldest NVRTC"
install --force-reinstall --no-deps --no-cache-dir "git+file://$checkout"
bin/oajax demo --steps 1
install --no-deps "nvidia-cuda-nvrtc-cu12==12.6.*"
expect kernels "NVRTC 12.6"

echo "A git URL, with no compiler"
CXX=false install --force-reinstall --no-deps --no-cache-dir "git+file://$checkout"
expect fallback "without its launcher"
