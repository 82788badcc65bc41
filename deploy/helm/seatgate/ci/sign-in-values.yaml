# Memory Core for people who give their client only the URL, behind an Ingress.
# The Secret "seatgate" holds gateway.secret, and "oidc" holds the application's client.secret.
# The application's redirect URI is https://mcp.example.com/oauth/callback.
publicUrl: https://mcp.example.com
gateway:
  image: seatgate:0.3.0 # the name that you gave it
  secrets: [oidc]
backend:
  image: memory-core:13.1.0 # likewise
sharedSecret:
  name: seatgate
config:
  oidc:
    - issuer: https://auth.example.com/realms/agents
  sign_in:
    client_id: seatgate
    client_secret_file: /run/secrets/oidc/client.secret
ingress:
  enabled: true
  tlsSecret: mcp-tls
