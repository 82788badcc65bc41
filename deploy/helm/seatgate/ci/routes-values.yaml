# Three servers under https://example.com/tools, through Gateway API, with an autoscaler.
# The Secret "seatgate" holds gateway.secret.
publicUrl: https://example.com/tools
gateway:
  image: seatgate:0.3.0 # the name that you gave it
backend:
  enabled: false
routes:
  # In this pod.
  - path: /search
    upstream: http://127.0.0.1:8001/mcp
  # In this namespace, and closed to all but the gateway by networkPolicy.upstreams.
  - path: /wiki
    upstream: http://wiki:8000/mcp
    rule:
      - {effect: allow, tools: ["*"]}
      - {effect: deny, tools: ["delete_*"]}
  # Elsewhere. It has to check the signed assertion.
  - path: /tickets
    upstream: https://tickets.example.com/mcp
    assertion: true
pod:
  containers:
    - name: search
      image: my-mcp-server:1.0.0
      resources:
        requests: {cpu: 100m, memory: 128Mi}
networkPolicy:
  upstreams: [{app: wiki}]
autoscaling:
  enabled: true
persistence:
  enabled: false
sharedSecret:
  name: seatgate
config:
  oidc:
    - issuer: https://auth.example.com/realms/agents
  # Holds the user pins and blocks, so it must persist its data.
  redis:
    url: redis://redis:6379
httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
