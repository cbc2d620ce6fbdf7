#!/usr/bin/env bash
# with-ssh [COMMAND...]: let the containers that hold the same key log in to each other.
# Serves SSH while COMMAND runs or, without one, until the container is stopped.
# The port is 2222 (HVTRAIN_SSH_PORT), and the key is /run/secrets/ssh_key (HVTRAIN_SSH_KEY).
# On real hosts, start it in a container with `--network host` on each (for GPUs, also
# `--gpus all --ulimit memlock=-1`), and give the first one the horovodrun command.
set -euo pipefail

key=${HVTRAIN_SSH_KEY:-/run/secrets/ssh_key}
port=${HVTRAIN_SSH_PORT:-2222} # not 22, because the server does not run as root
if [[ ! -f $key || ! -r $key ]]; then
    echo "with-ssh: user $(id -u) can't read a key at $key. Make one with" \
        "\`ssh-keygen -t ed25519 -N '' -f FILE\` and mount it there." >&2
    exit 2
fi

install --directory --mode 700 ~/.ssh
install --mode 600 "$key" ~/.ssh/id_ed25519
ssh-keygen -y -P '' -f ~/.ssh/id_ed25519 >~/.ssh/authorized_keys
# The job's key is also each server's, so hosts are verified without a list of their names.
echo "* $(cat ~/.ssh/authorized_keys)" >~/.ssh/known_hosts
printf '%s\n' "Port $port" "StrictHostKeyChecking yes" "BatchMode yes" >~/.ssh/config
chmod 600 ~/.ssh/*

server=(
    /usr/sbin/sshd -f /dev/null -p "$port" -h ~/.ssh/id_ed25519
    -o AuthenticationMethods=publickey -o PidFile=none -o "SetEnv=PATH=$PATH"
)
(($#)) || exec "${server[@]}" -D -e
"${server[@]}"
exec "$@"
