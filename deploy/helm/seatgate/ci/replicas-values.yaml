# Three replicas of any MCP server, for pods that show their service account's token with the audience "mcp".
# The Secret "seatgate" holds gateway.secret.
replicas: 3
gateway:
  image: seatgate:0.3.0 # the name that you gave it
  clusterCredentials: true
backend:
  kind: generic
  image: my-mcp-server:1.0.0
  port: 8000
persistence:
  enabled: false
sharedSecret:
  name: seatgate
config:
  oidc:
    # kubectl get --raw /.well-known/openid-configuration shows your cluster's issuer.
    - name: cluster
      issuer: https://kubernetes.default.svc.cluster.local
      jwks_url: https://kubernetes.default.svc/openid/v1/jwks
      ca_file: /run/cluster/ca.crt
      bearer_file: /run/cluster/token
      allow_users: ["system:serviceaccount:agents:indexer"]
  # Holds the user pins and blocks, so it must persist its data.
  redis:
    url: redis://redis:6379
  limits:
    connections: 4096
route:
  audiences: [mcp]
