# Goes after compose.yaml, to give each of its hosts a GPU. See docs/launching.md.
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
