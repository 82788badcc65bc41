# Two replicas of any stateless MCP server, for people who sign in and agents with seats. All state is in Redis.
# The Secret "seatgate" holds gateway.secret, and "oidc" holds the application's client.secret.
publicUrl: https://mcp.example.com
replicas: 2
gateway:
  image: seatgate:0.3.0 # the name that you gave it
  secrets: [oidc]
backend:
  kind: generic
  image: my-mcp-server:1.0.0
  port: 8000
  stateful: false
persistence:
  enabled: false
sharedSecret:
  name: seatgate
config:
  state: redis
  # List your ingress controller's addresses in trusted_proxies.
  # Redis must persist its data. Whoever can write to it can admit anyone, so give it a password or a NetworkPolicy.
  redis:
    url: redis://redis:6379
  seats:
    plane: production
  oidc:
    - issuer: https://auth.example.com/realms/agents
  sign_in:
    client_id: seatgate
    client_secret_file: /run/secrets/oidc/client.secret
ingress:
  enabled: true
  tlsSecret: mcp-tls
