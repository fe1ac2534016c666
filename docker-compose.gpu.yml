# Goes on top of docker-compose.yml, as in `make up GPU=1`: one worker on each of cards 0 and 1.
#
# Replicas of one service would all be given the same card, so each card has a service of its own,
# and they all answer to the name `worker`. Copy or delete `worker-gpu1` to match your cards.

x-gpu-worker: &gpu-worker
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      EXTRAS: ${CUDA_EXTRA:-cuda12}
  command: teletensor-worker --bind 0.0.0.0:7711 --state-dir /var/lib/teletensor --backend cupy
  mem_limit: ${WORKER_MEMORY:-16g}
  volumes: ["kernels:/home/teletensor/.cache"]
  networks:
    default: {aliases: [worker]}

services:
  worker:
    <<: *gpu-worker
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  worker-gpu1:
    <<: *gpu-worker
    extends: {file: docker-compose.yml, service: worker}
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  master:
    depends_on:
      worker-gpu1: {condition: service_healthy}

volumes:
  kernels: # Compiled kernels outlive the containers.
