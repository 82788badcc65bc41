# Memory Core behind the gateway, on one host. docs/deploy.md has the steps.
name: seatgate

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-seatgate: &seatgate
  <<: *confined
  build:
    context: ../..
    dockerfile: deploy/Containerfile
  # The owner of ./config, ./state and ./tokens, so that the secrets in them can have mode 0600.
  user: ${SEATGATE_USER:?write SEATGATE_USER=<your uid>:<your gid> into .env}
  read_only: true

services:
  gateway:
    <<: *seatgate
    restart: unless-stopped
    # The only published port. On loopback, because it speaks plain HTTP.
    ports: ["127.0.0.1:8080:8080"]
    networks: [default, backend]
    # The folder and not its files, because a mounted file is not followed when it is replaced.
    volumes: ["./config:/etc/seatgate:ro", "./state:/var/lib/seatgate/state"]
    # Compose stops the gateway first, so calls in flight still have their backend.
    depends_on:
      memory-core: {condition: service_healthy}
    stop_grace_period: 30s
    # Asks the running gateway and nothing else. `doctor` would open a session at Memory Core each time.
    healthcheck:
      test: [CMD, seatgate, ready]
      interval: 15s
      start_period: 20s
    deploy:
      resources:
        reservations: {memory: 64M}
        limits: {memory: 512M}

  # docker compose run --rm seat mint NAME. The gateway cannot write the registry or see the tokens.
  seat:
    <<: *seatgate
    profiles: [tools]
    entrypoint: [seatgate, seat]
    command: [list]
    network_mode: none
    volumes: ["./config:/etc/seatgate", "./tokens:/var/lib/seatgate/tokens"]

  # docker compose run --rm admin user block NAME, and any other command, beside the running gateway.
  admin:
    <<: *seatgate
    profiles: [tools]
    command: [doctor]
    # The gateway's control socket belongs to its network namespace.
    network_mode: service:gateway
    volumes:
      - ./config:/etc/seatgate
      - ./state:/var/lib/seatgate/state
      - ./tokens:/var/lib/seatgate/tokens
    tmpfs: [/tmp]

  # It believes the identity header of whoever reaches it: publish no port, and add nothing to its network.
  memory-core:
    <<: *confined
    build:
      context: ../memory-core
      dockerfile: Containerfile
    restart: unless-stopped
    read_only: true
    networks: [backend]
    volumes: ["memory-core:/data"]
    tmpfs: [/tmp]
    # Never add NEO_AUTH_ISSUER_URL, NEO_AUTH_HOST or NEO_AUTH_MODE: it would refuse the gateway.
    environment:
      NEO_TRANSPORT: sse
      MCP_HTTP_PORT: "3001"
      NEO_MCP_LISTEN_HOST: 0.0.0.0
      NEO_MCP_ALLOWED_HOSTS: memory-core
      NEO_AUTH_TRUST_PROXY_IDENTITY: "true"
      NEO_AUTH_AUTO_PROVISION_IDENTITY_SOURCES: proxy-header
      NEO_MEMORY_SHARING_DEFAULT_POLICY: private
      NEO_MAILBOX_DEFAULT_REPLY_POLICY: blocked
      NEO_NL_AUTO_CONNECT: "false"
      NEO_MEMORY_WAL_IN_PROCESS_DRAIN: "true"
      NEO_MESSAGE_WAL_IN_PROCESS_DRAIN: "true"
      NEO_MEMORY_DB_PATH: /data/graph.sqlite
      NEO_MEMORY_WAL_DIR: /data/wal
      NEO_AI_DAEMON_DIR: /data/wake
      HOME: /data
      NEO_CHROMA_HOST: chroma
      NEO_CHROMA_PORT: "8000"
      # Memory tools need an embedding service. These are passed on if .env sets them.
      NEO_OPENAI_COMPATIBLE_HOST:
      NEO_OPENAI_COMPATIBLE_EMBEDDING_MODEL:
      NEO_OPENAI_COMPATIBLE_API_KEY:
      NEO_VECTOR_DIMENSION:
    depends_on: [chroma]
    healthcheck:
      test: [CMD, node, -e, "net.connect(process.env.MCP_HTTP_PORT, '127.0.0.1', process.exit)"]
      interval: 10s
      start_period: 3m
    deploy:
      resources:
        reservations: {memory: 512M}
        limits: {memory: 1G}

  # It holds every user's memories and has no authentication either.
  chroma:
    <<: *confined
    image: chromadb/chroma:1.5.9
    restart: unless-stopped
    networks: [backend]
    volumes: ["chroma:/data"]
    environment:
      ANONYMIZED_TELEMETRY: "False"
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/8000"]
    deploy:
      resources:
        reservations: {memory: 256M}
        limits: {memory: 2G}

networks:
  backend:

volumes:
  memory-core:
  chroma:
