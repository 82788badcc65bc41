# A Node and a Python server over stdio, with a confined process and a home on the volume for each caller.
# The Secret "seatgate" holds registry.json and gateway.secret.
gateway:
  image: seatgate-servers:0.3.0 # built from deploy/servers/Containerfile
  secrets: [seatgate]
  # The servers run in this container.
  resources:
    limits: {memory: 2Gi}
backend:
  enabled: false
routes:
  - path: /memory
    command: [mcp-server-memory]
    process:
      env: {MEMORY_FILE_PATH: "{home}/memory.jsonl"}
      network: none
  - path: /time
    command: [mcp-server-time, --local-timezone=UTC]
    process:
      network: none
sharedSecret:
  name: seatgate
config:
  seats:
    plane: production
    registry: /run/secrets/seatgate/registry.json
