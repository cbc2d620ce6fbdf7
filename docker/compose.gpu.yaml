# Goes after compose.yaml, to give each of its hosts a GPU. It needs NVIDIA's Container Toolkit.
#
#   docker compose --file docker/compose.yaml --file docker/compose.gpu.yaml run --rm first
#
# FIRST_GPU (default 0) and SECOND_GPU (default 1) name two different cards, by index or UUID.
# HVTRAIN_IMAGE and HVTRAIN_MEMLOCK work as for launch.sh.
x-host: &host
  image: ${HVTRAIN_IMAGE:-hvtrain:cuda}
  ulimits:
    # NCCL and pinned buffers lock memory.
    memlock: ${HVTRAIN_MEMLOCK:--1}

# Each rank takes all the GPUs of its host, so the two must not be given the same one.
services:
  first:
    <<: *host
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${FIRST_GPU:-0}"], capabilities: [gpu]}

  second:
    <<: *host
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SECOND_GPU:-1}"], capabilities: [gpu]}
