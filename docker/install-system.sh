#!/usr/bin/env bash
# What both images take from Debian or Ubuntu: Python, build tools, Open MPI, SSH and a user.
set -euo pipefail
user_id=$1

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    ca-certificates cmake g++ git libopenmpi-dev make openmpi-bin openssh-client openssh-server \
    python3-dev python3-venv
rm -rf /var/lib/apt/lists/*

# Installing the server made host keys, which everyone who pulls the image would share.
rm -f /etc/ssh/ssh_host_*

# Ubuntu's images already give 1000 to a user of their own.
if taken=$(getent passwd "$user_id"); then userdel --remove "${taken%%:*}"; fi
useradd --create-home --no-log-init --shell /bin/bash --uid "$user_id" hvtrain
install --directory --owner hvtrain /src /storage

python3 -m venv /opt/venv
