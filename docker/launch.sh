#!/usr/bin/env bash
# Start a container with UNITER's mounts, and the current folder as /src.
#
#   docker/launch.sh TXT_DB IMG_DB OUTPUT PRETRAIN [COMMAND...]
#
# The four folders become /txt, /img, /storage and /pretrain. COMMAND, or a shell, runs under your
# user id, in hvtrain:cuda if there are GPUs and otherwise in hvtrain:cpu.
# CUDA_VISIBLE_DEVICES chooses the GPUs (default: all there are), and HVTRAIN_IMAGE the image.
# HVTRAIN_MEMLOCK is the bytes that a container with GPUs may lock (default: -1, for no limit).
# NCCL and pinned buffers lock memory. Set it if your engine, as a rootless one, allows less.

# A subshell, so that sourcing this file, as UNITER's users do, can't end or change their shell.
(
    set -euo pipefail

    fail() { echo "launch: $*" >&2; exit 2; }

    # Docker reads --mount and --gpus as CSV, so a comma in a value needs quotes.
    quoted() { printf '"%s"' "${1//\"/\"\"}"; }

    bind_folder() {
        [[ -d $1 ]] || fail "$1 is not a folder"
        flags+=(--mount "type=bind,$(quoted "src=$(realpath -- "$1")"),dst=$2")
    }

    (($# >= 4)) || fail "usage: docker/launch.sh TXT_DB IMG_DB OUTPUT PRETRAIN [COMMAND...]"

    # As the caller, so that the results are theirs. Data loaders need the host's shared memory.
    flags=(--rm --init --interactive --ipc=host --user "$(id -u):$(id -g)")
    flags+=(--env HOME=/tmp --env USER=hvtrain --workdir /src)
    if [[ -t 0 && -t 1 ]]; then flags+=(--tty); fi

    bind_folder "$PWD" /src
    bind_folder "$1" /txt,readonly
    bind_folder "$2" /img,readonly
    bind_folder "$4" /pretrain,readonly
    mkdir -p -- "$3" || fail "can't create $3"
    bind_folder "$3" /storage

    image=hvtrain:cuda
    if [[ -n ${CUDA_VISIBLE_DEVICES:-} && $CUDA_VISIBLE_DEVICES != -1 ]]; then
        flags+=(--gpus "$(quoted "device=$CUDA_VISIBLE_DEVICES")")
    elif [[ -z ${CUDA_VISIBLE_DEVICES+set} && $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
        flags+=(--gpus all)
    else
        image=hvtrain:cpu
    fi
    # NCCL and pinned buffers lock memory. Not on CPUs, as a rootless engine may refuse it.
    if [[ $image == hvtrain:cuda ]]; then flags+=(--ulimit "memlock=${HVTRAIN_MEMLOCK:--1}"); fi

    exec docker run "${flags[@]}" "${HVTRAIN_IMAGE:-$image}" "${@:5}"
)
