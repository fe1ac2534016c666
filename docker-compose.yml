# Two workers, and a master that runs the digits demo on them. `make up` makes the token and starts
# all three. docs/deployment.md has the settings.

x-build: &build
  context: .
  dockerfile: docker/Dockerfile
  args: # With their defaults, since Compose 1 would pass an unset one as empty.
    BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim}
    WHEELS: ${WHEELS:-docker/wheels}

x-confined: &confined
  secrets: [token]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  worker:
    <<: *confined
    build: *build
    command: [teletensor-worker, --bind, "0.0.0.0:7711", --state-dir, /var/lib/teletensor]
    # With no name, so that each replica has a volume of its own for its published tensors.
    volumes: [/var/lib/teletensor]
    restart: unless-stopped
    # A worker on the CPU reads this limit, and allows 90% of it for tensors.
    mem_limit: ${WORKER_MEMORY:-4g}
    # Notice a master behind a dead link in about a minute, where Linux would try for 15.
    sysctls: {net.ipv4.tcp_retries2: 7}
    deploy:
      replicas: 2
    logging:
      driver: json-file
      options: {max-size: 10m, max-file: "3"}

  master:
    <<: *confined
    build: *build
    command: [python, examples/digits.py]
    environment:
      TELETENSOR_WORKERS: worker # This name resolves to every replica.
    depends_on:
      worker: {condition: service_healthy}
    healthcheck: {disable: true}
    stop_signal: SIGINT # As process 1, Python would ignore SIGTERM.

secrets:
  token:
    file: ${TOKEN_FILE:-.secrets/token}
