#!/usr/bin/env bash
# Build the CPU image from the last commit and train the demo in it, without a Docker engine.
# Arguments go to `buildah bud`. BASE names a local image; without it, one is bootstrapped.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "image: $*" >&2; exit 2; }

[[ $(id -u) == 0 ]] || fail "building without an engine needs root"
for tool in buildah debootstrap git; do
    command -v "$tool" >/dev/null || fail "$tool is missing. On Debian: apt-get install $tool"
done

export STORAGE_DRIVER=${STORAGE_DRIVER:-vfs} BUILDAH_ISOLATION=chroot
IMAGE=localhost/hvtrain:cpu
scratch=$(mktemp -d)
container=
clean_up() {
    [[ -z $container ]] || buildah rm "$container" >/dev/null
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT

bootstrap_base() {
    debootstrap --variant=minbase bookworm "$scratch/base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$scratch/base" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "$container"
    buildah commit --quiet --rm "$container" "$BASE"
    container=
}

inside() { buildah run "$container" -- "$@"; }

if [[ -z ${BASE:-} ]]; then
    BASE=localhost/hvtrain-base:bookworm
    buildah inspect --type image "$BASE" &>/dev/null || bootstrap_base
fi
git clone --quiet . "$scratch/source"
buildah bud --pull-never --build-arg "BASE=$BASE" --tag "$IMAGE" "$@" \
    --file "$scratch/source/docker/Dockerfile.cpu" "$scratch/source"

container=$(buildah from --pull-never "$IMAGE")
[[ $(inside id -u) != 0 ]] || fail "the image runs as root"
keys=$(buildah run --user root "$container" -- \
    find /etc/ssh /home /root /opt/hvtrain -name 'ssh_host_*' -o -name .ssh)
[[ -z $keys ]] || fail "the image holds keys: $keys"
inside horovodrun -np 2 hvtrain demo --output_dir /storage/demo
inside python -c '
import json
summary = json.load(open("/storage/demo/summary.json"))
assert (summary["engine"], summary["replicas"]) == ("horovod", 2), summary
assert summary["accuracy"] >= 0.9, summary
'
echo "image: $IMAGE trained the demo on 2 ranks"
