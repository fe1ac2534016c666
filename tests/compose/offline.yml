# Goes on top of docker-compose.yml in tests. Neither builds nor containers can reach the outside,
# and that includes looking up the name of a worker that has gone.

x-offline: &offline
  build: {context: ., network: none}
  dns: [127.0.0.1]
  dns_search: [.]

services:
  worker: *offline
  master: *offline

networks:
  default:
    internal: true
