# Shared by the other scripts: builds the wheel, and keeps virtual environments under .venv/.
# ONNX Runtime's packages overwrite one another, so each has an environment of its own.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PYTHON="${PYTHON:-python3}"
export PIP_DISABLE_PIP_VERSION_CHECK=1 ORT_DISABLE_TELEMETRY=1
unset PYTHONDONTWRITEBYTECODE # Else every process would compile all that it imports again.
export ORT_OPTIM_BUILD_CACHE="${ORT_OPTIM_BUILD_CACHE:-$PWD/.venv/objects}"
mkdir -p "$ORT_OPTIM_BUILD_CACHE"

# environment NAME EXTRAS [PIP ARGUMENTS...]: .venv/NAME, with the current code installed.
environment() {
    local folder=".venv/$1" extras="$2" wheels=".venv/wheel-cuda-${ORT_OPTIM_CUDA:-auto}"
    shift 2
    [ -x "$folder/bin/pip" ] || "$PYTHON" -m venv "$folder"
    if [ ! -e "$wheels/built" ] || [ -n "$(find ort_optim CMakeLists.txt pyproject.toml \
        -type f ! -name '*.pyc' -newer "$wheels/built")" ]; then
        echo "Building ort-optim and any kernels that have changed: up to a few minutes." >&2
        rm -rf "$wheels"
        "$folder/bin/pip" install --quiet --no-compile numpy "$@" &
        "$folder/bin/pip" wheel --quiet --no-deps --wheel-dir "$wheels" .
        touch "$wheels/built"
        wait $!
    fi
    echo "Installing into $folder" >&2
    local wheel=("$wheels"/*.whl)
    "$folder/bin/pip" install --quiet --no-compile "${wheel[0]}[$extras]" "$@"
    "$folder/bin/pip" install --quiet --no-deps --force-reinstall "${wheel[0]}"
}

javascript_packages() {
    [ hosts/js/node_modules -nt hosts/js/package-lock.json ] || npm ci --silent --prefix hosts/js
}

on_linux_x86() { [ "$(uname -sm)" = "Linux x86_64" ]; }

# newest_environment [EXTRAS...]: the newest ONNX Runtime, with the peers of tests and benchmarks.
newest_environment() {
    environment newest "$(printf %s, "$@" cpu)examples" \
        -r requirements/test.txt -r requirements/peers.txt -r requirements/newest.txt
    if on_linux_x86; then
        # They would otherwise bring a PyTorch or an ORT of their own choosing, or a web client.
        .venv/newest/bin/pip install --quiet --no-compile --no-deps fbgemm-gpu-cpu==1.8.0 \
            onnxruntime-genai torch_geometric xxhash torchrec==1.8.0 tensordict torchmetrics==1.0.3
    fi
}

# Whether onnxruntime-training-cpu 1.19.2 has a wheel for this platform and Python. A failure to
# reach the index is not taken for a no: the newest environment has just been installed from it.
has_training_wheel() {
    if ! .venv/newest/bin/pip install --quiet --dry-run --no-deps --only-binary :all: \
        onnxruntime-training-cpu==1.19.2 >/dev/null 2>&1; then
        echo "onnxruntime-training-cpu 1.19.2 has no wheel for this platform and Python:" \
            "leaving out what needs it." >&2
        return 1
    fi
}

# ONNX Runtime 1.19.2, the oldest that is supported and the last with a training package.
training_environment() {
    environment training training,examples \
        -r requirements/oldest.txt -r requirements/test.txt -r requirements/peers.txt
}
