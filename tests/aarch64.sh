#!/bin/sh
# Unpacks an arm64 Python into the folder $1, and runs the kernels' tests with it under qemu.
# It changes nothing outside that folder. Further arguments go to pytest.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
root=$(realpath "$1")
shift

if [ ! -e "$root/ready" ]; then
    touch "$root/apt/status"
    apt() {
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 \
            -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" \
            -o Dir::Cache="$root/apt" -o APT::Sandbox::User="$(id -un)" "$@"
    }
    apt update
    apt install -y --download-only --no-install-recommends python3.11 libstdc++6 libgomp1
    for package in "$root"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    # From 2.11 on, the usual aarch64 wheel of torch is a CUDA build.
    python3 -m pip install -q --no-deps --target "$root/site" --python-version 3.11 \
        --only-binary :all: --platform manylinux_2_28_aarch64 torch==2.10.0
    python3 -m pip install -q --target "$root/site" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 numba scipy pytest hypothesis mpmath typer filelock \
        sympy networkx jinja2 fsspec typing_extensions platformdirs
    touch "$root/ready"
fi

# Tests that start another Python, or torch.compile, cannot run under qemu-user.
PYTHONPATH="$root/site:src:impl" PYTHONPYCACHEPREFIX="$root/cache" NUMBA_CACHE_DIR="$root/cache" \
    exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3.11" -m pytest \
    tests/routines/test_kernels.py tests/routines/test_losses.py \
    tests/routines/test_optimizer_behaviour.py \
    -k "not (portable or compile or install or fork or distributed)" "$@"
