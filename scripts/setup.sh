#!/usr/bin/env bash
# Create .venv and install whatever is missing from it. Safe to interrupt and to run again.
set -euo pipefail
cd "$(dirname "$0")/.."

PYTHON=${PYTHON:-python3}
VENV_PYTHON=.venv/bin/python
STAMP=.venv/setup.stamp
# Releases that Horovod is known to build against. A torch that is already in .venv is kept.
CPU_TORCH='torch==2.13.0+cpu'
CUDA_TORCH='torch==2.14.*'
PYTORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu

say() { echo "setup: $*"; }
fail() { say "$*" >&2; exit 2; }
have() { command -v "$1" >/dev/null; }
pip_install() { "$VENV_PYTHON" -m pip --no-input --disable-pip-version-check install "$@"; }

# Never asks for a password: make may be running unattended.
as_root() {
    if [[ $(id -u) == 0 ]]; then "$@"; else sudo -n "$@"; fi
}

apt_install() {
    if ! have apt-get || ! as_root true 2>/dev/null; then
        say "can't install $* without root and apt-get. On Debian: sudo apt-get install $*"
        return 1
    fi
    say "installing $*"
    local unattended=(env DEBIAN_FRONTEND=noninteractive)
    local apt=("${unattended[@]}" apt-get -qq -o DPkg::Lock::Timeout=120)
    # Neither need succeed. The first finishes an interrupted install, which would block apt.
    as_root "${unattended[@]}" dpkg --configure -a >/dev/null || true
    as_root "${apt[@]}" update || true
    as_root "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# pip writes INSTALLER after a package's files. Without it, the package may be only half there.
forget_half_installed_packages() {
    local record
    for record in .venv/lib/python*/site-packages/*.dist-info; do
        if [[ -d $record && ! -e $record/INSTALLER ]]; then
            say "the install of $(basename "$record" .dist-info) was interrupted; repeating it"
            rm -rf "$STAMP" "$record"
        fi
    done
}

create_venv() {
    "$VENV_PYTHON" -m pip show pip &>/dev/null && return
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "hvtrain needs Python 3.11 or newer. Name one, as in: make setup PYTHON=python3.12"
    if ! "$PYTHON" -c 'import ensurepip' 2>/dev/null; then
        apt_install "$(debian_python "$PYTHON")-venv" || fail "$PYTHON can't create environments."
    fi
    say "creating .venv"
    "$PYTHON" -m venv .venv
}

debian_python() { "$1" -c 'import sysconfig; print("python" + sysconfig.get_python_version())'; }

# Nothing fails here: a cached wheel needs no tools, and install-horovod names any that it lacks.
install_build_tools() {
    local missing=() headers
    { have c++ && have make; } || missing+=(build-essential)
    headers=$("$VENV_PYTHON" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [[ -e $headers/Python.h ]] || missing+=("$(debian_python "$VENV_PYTHON")-dev")
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}" || true
    have cmake || pip_install --quiet cmake || true
}

install_mpi() {
    [[ ${HOROVOD_WITHOUT_MPI:-} == 1 ]] && return
    have mpirun && mpicc -E -x c - <<<'#include <mpi.h>' &>/dev/null && return
    apt_install libopenmpi-dev openmpi-bin || say "going on without Open MPI"
}

has_gpu() { [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }
has_cuda_toolkit() {
    have nvcc || [[ -x ${HOROVOD_CUDA_HOME:-${CUDA_HOME:-/usr/local/cuda}}/bin/nvcc ]]
}

# Only a CPU build can match "+cpu", so neither attempt can start a CUDA download. The user's own
# index goes first; PyTorch's gets one short try, since a firewall may swallow it.
install_cpu_torch() {
    say "installing $CPU_TORCH"
    pip_install --quiet --no-deps "$CPU_TORCH" 2>/dev/null ||
        pip_install --no-deps --retries 0 --timeout 10 --index-url "$PYTORCH_CPU_INDEX" "$CPU_TORCH"
}

install_torch() {
    compgen -G '.venv/lib/python*/site-packages/torch-*.dist-info' >/dev/null && return
    if ! has_gpu; then
        install_cpu_torch && return
        say "no CPU build of torch can be had, so taking the default one, which may be several GB"
    elif ! has_cuda_toolkit; then
        say "Horovod can't use this machine's GPU without the CUDA toolkit, so taking a CPU torch."
        say "To use the GPU, install the toolkit, delete .venv and run make again."
        install_cpu_torch && return
    fi
    pip_install "$CUDA_TORCH"
}

main() {
    mkdir -p .venv
    if have flock; then # two makes at once must not install over each other
        exec 9>.venv/setup.lock
        flock -n 9 || { say "waiting for another set-up to finish" && flock 9; }
    fi
    forget_half_installed_packages
    local wanted
    wanted=$(cat pyproject.toml scripts/setup.sh | cksum)
    if [[ ! -x $VENV_PYTHON || $(cat "$STAMP" 2>/dev/null) != "$wanted" ]]; then
        create_venv
        install_build_tools
        install_mpi
        install_torch
        say "installing hvtrain and its dependencies"
        pip_install --quiet --editable '.[dev]'
        echo "$wanted" >"$STAMP"
    fi
    "$VENV_PYTHON" -m hvtrain install-horovod
}

main
