# docs/deploy.md explains these, and ci/ holds working examples.

# The URL at which clients reach the gateway. Tokens' audience is this plus the route's path.
# Default: the Service's, http://<name>.<namespace>.svc:<port>.
publicUrl: ""

# More than one needs sharedSecret, and config.redis unless all callers are seats. Memory Core runs as one.
replicas: 1

# An existing Secret with 32 or more random bytes, which key sessions, assertions and sign-ins.
# Without it, every start of the gateway makes its own. config.sign_in needs it.
sharedSecret:
  name: ""
  key: gateway.secret

# seatgate.toml as YAML; see docs/configuration.md. It needs at least one credential source.
# The chart writes listen, admin_listen, public_url, secret_file and the route,
# and user_pins and sign_in.store unless they are set.
config: {}

# The keys of the backend's [[route]], such as accept, guard, rule and limit. The chart writes upstream.
route:
  path: /mcp

gateway:
  # No image is published: build deploy/Containerfile and give its name.
  image: ""
  imagePullPolicy: IfNotPresent
  # "[::]" in a cluster with IPv6.
  bindAddress: 0.0.0.0
  port: 8080
  adminPort: 9090
  # Existing Secrets. Each key becomes the file /run/secrets/<Secret>/<key>.
  secrets: []
  # Mounts a token and the cluster's CA in /run/cluster, to read the cluster's own key set.
  clusterCredentials: false
  # Name: value, or name: {valueFrom: ...}. For SEATGATE_LOG, OTEL_* and HTTPS_PROXY.
  env: {}
  volumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}

backend:
  # "memory-core" brings its settings, the route's profile and probes. "generic" is any other server.
  kind: memory-core
  # For Memory Core, build deploy/memory-core/Containerfile and give its name.
  image: ""
  imagePullPolicy: IfNotPresent
  command: []
  args: []
  port: 3001
  path: /mcp
  # Whether it keeps sessions in memory. If so, replicas get session affinity.
  stateful: true
  # Memory Core only: keeps users apart. False is one team that shares on purpose.
  privateMemories: true
  # How long it keeps running once the pod is told to stop, so that calls in flight finish.
  drainSeconds: 20
  # As for the gateway. These win over the chart's own settings for Memory Core.
  env: {}
  secrets: []
  volumeMounts: []
  # startupProbe, readinessProbe and livenessProbe, each replacing the chart's check of the port.
  probes: {}
  readOnlyRootFilesystem: true
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}

# The backend's data, and one replica's user pins and grants. When off, it lasts as long as the pod.
persistence:
  enabled: true
  mountPath: /data
  size: 5Gi
  storageClass: ""
  existingClaim: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# Sends publicUrl's host to the Service.
ingress:
  enabled: false
  className: ""
  annotations: {}
  tlsSecret: ""

# The backend trusts whoever reaches its port. This policy admits only the gateway's.
networkPolicy:
  enabled: true
  # Peers that may reach the gateway. Empty: anyone, since the gateway authenticates.
  from: []
  # Peers that may reach the admin port, such as Prometheus. Empty: nobody. Probes need no entry.
  metricsFrom: []

# For the Prometheus Operator. Needs networkPolicy.metricsFrom.
podMonitor:
  enabled: false
  labels: {}

pod:
  labels: {}
  annotations: {}
  # Where the platform assigns ids, as OpenShift does, set the three of them to null.
  securityContext:
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
  imagePullSecrets: []
  volumes: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

# Names every object. Default: the release's name.
fullnameOverride: ""
