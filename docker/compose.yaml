# Two containers that stand for two hosts, with a rank on each. This trains the demo:
#
#   ssh-keygen -t ed25519 -N '' -f ~/job-key
#   mkdir -p runs
#   export OUTPUT=$PWD/runs SSH_KEY=~/job-key
#   docker compose --file docker/compose.yaml run --rm first
#   docker compose --file docker/compose.yaml down
#
# Words after `first` replace the demo. TXT_DB, IMG_DB and PRETRAIN set the other mounts. The image's
# user must be able to read the key and write to OUTPUT: build with --build-arg USER_ID=$(id -u).
# This file asks for nothing that a machine without GPUs lacks; compose.gpu.yaml adds them.
name: hvtrain

x-host: &host
  image: ${HVTRAIN_IMAGE:-hvtrain:cpu}
  init: true
  shm_size: 2gb
  secrets: [ssh_key]
  volumes:
    - {type: bind, source: "${TXT_DB:-.}", target: /txt, read_only: true}
    - {type: bind, source: "${IMG_DB:-.}", target: /img, read_only: true}
    - {type: bind, source: "${PRETRAIN:-.}", target: /pretrain, read_only: true}
    # Both hosts write their part of each checkpoint here.
    - {type: bind, source: "${OUTPUT:?name a folder for the results}", target: /storage}
    - {type: bind, source: .., target: /src}

services:
  second:
    <<: *host
    hostname: second
    command: [with-ssh]
    healthcheck:
      test: [CMD, ssh, localhost, "true"]
      interval: 2s
      retries: 15

  first:
    <<: *host
    hostname: first
    depends_on:
      second: {condition: service_healthy}
    entrypoint: [with-ssh, horovodrun, -np, "2", -H, "first:1,second:1"]
    command: [hvtrain, demo, --output_dir, /storage/demo]

secrets:
  ssh_key:
    file: ${SSH_KEY:?name a private key made for this job}
