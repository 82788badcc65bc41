# Memory Core for people who sign in with OIDC, behind an Ingress.
# The Secret "seatgate" holds gateway.secret, and "oidc" holds client.secret.
publicUrl: https://mcp.example.com
gateway:
  image: seatgate:0.3.0 # the name that you gave it
  secrets: [oidc]
backend:
  image: memory-core:13.1.0 # likewise
  # Memory tools need these two services. Mailbox and permission tools do not.
  env:
    NEO_CHROMA_HOST: chroma
    NEO_CHROMA_PORT: 8000
    NEO_OPENAI_COMPATIBLE_HOST: http://embeddings:11434
sharedSecret:
  name: seatgate
config:
  oidc:
    - issuer: https://auth.example.com/realms/agents
      client_id: gateway
      client_secret_file: /run/secrets/oidc/client.secret
route:
  required_scopes: ["mcp:tools"]
  limit:
    - {tools: ["*"], requests: 600, per: 1m}
ingress:
  enabled: true
  tlsSecret: mcp-tls
networkPolicy:
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress}
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
