# docs/deploy.md explains these, and ci/ holds working examples.

# The URL at which clients reach the gateway. Tokens' audience is this plus the route's path.
# It may have a path. Default: the Service's, http://<name>.<namespace>.svc:<port>.
publicUrl: ""

# More than one needs sharedSecret, and config.redis unless all callers are seats. Memory Core runs as one.
replicas: 1

# Declares that your ingress or mesh sends all requests of one caller to one pod. Without it, a route with
# `command` runs as one replica, because two processes that write one caller's home can lose each other's writes.
callerAffinity: false

# Takes the place of replicas. Needs sharedSecret and config.redis.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 6
  # Percent of the pod's CPU requests.
  targetCPU: 75
  # A HorizontalPodAutoscaler's metrics, in place of targetCPU, and its behavior.
  metrics: []
  behavior: {}
  # Leaves the number of replicas to an autoscaler of your own, such as KEDA.
  external: false

# An existing Secret with 32 or more random bytes, which key sessions, assertions and sign-ins.
# Without it, every start of the gateway makes its own. config.sign_in needs it.
sharedSecret:
  name: ""
  key: gateway.secret
  # During a rotation: another key of that Secret, which still opens what it made.
  previousKey: ""

# seatgate.toml as YAML; see docs/configuration.md. It needs at least one credential source.
# The chart writes listen, admin_listen, public_url, secret_file and the routes. Unless `state` is set, it keeps state
# on the volume of one replica, or else in Redis. A relative `state` or process.home is below /var/lib/seatgate.
# Audit lines go to audit.jsonl in that folder, or without the volume to stdout; `audit: false` stops them.
config: {}

# Files beside seatgate.toml, by name, such as a route's tools_lock. They are in a ConfigMap, so give no secret.
files: {}

# Before an upgrade, a Job runs `seatgate check --offline` on the new configuration, and a refusal fails the upgrade.
# Turn it off if the configuration needs a file from an init container, a writable claim or a Secret of the same upgrade.
checkUpgrades: true

# The keys of the backend's [[route]], such as accept, guard, rule and limit. The chart writes upstream.
route:
  path: /mcp

# Further [[route]] tables, whole. A server of pod.containers is at http://127.0.0.1:<its port>.
routes: []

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
  envFrom: []
  volumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}

backend:
  # False leaves out this container and its route, so that routes names every server.
  enabled: true
  # "memory-core" brings its settings, the route's profile and probes. "generic" is any other server.
  kind: memory-core
  # For Memory Core, build deploy/memory-core/Containerfile and give its name.
  image: ""
  imagePullPolicy: IfNotPresent
  command: []
  args: []
  port: 3001
  path: /mcp
  # Whether a server in the pod keeps sessions in memory. If so, replicas get session affinity.
  stateful: true
  # Memory Core only: keeps users apart. False is one team that shares on purpose.
  privateMemories: true
  # How long it keeps running once the pod is told to stop, so that calls in flight finish.
  drainSeconds: 20
  # As for the gateway. These win over the chart's own settings for Memory Core.
  env: {}
  envFrom: []
  secrets: []
  volumeMounts: []
  # startupProbe, readinessProbe and livenessProbe, each replacing the chart's check of the port.
  probes: {}
  readOnlyRootFilesystem: true
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}

# The backend's data, and one replica's state, audit trail and callers' homes. When off, it lasts as long as the pod.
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

serviceAccount:
  # False uses an existing one, by name.
  create: true
  name: ""
  # For workload identity, such as eks.amazonaws.com/role-arn.
  annotations: {}
  # Gives every container a token for the API server. The gateway needs none.
  automountToken: false

# Sends publicUrl to the Service, with the OAuth metadata that belongs to it.
ingress:
  enabled: false
  className: ""
  annotations: {}
  tlsSecret: ""
  # Whether your annotations take publicUrl's path off each request. Only sign-in under a path needs that.
  stripsPrefix: false

# The same with Gateway API.
httpRoute:
  enabled: false
  # Such as [{name: public, namespace: gateways, sectionName: https}].
  parentRefs: []
  labels: {}
  annotations: {}
  # It bounds a whole stream. "" leaves the field out, since not every controller supports it; "0s" is no limit.
  # Set "0s" with a controller that is built on Envoy, whose default is 15s.
  timeout: ""
  filters: []

# The backend trusts whoever reaches its port. This policy admits only the gateway's.
networkPolicy:
  enabled: true
  # Peers that may reach the gateway. Empty: anyone, since the gateway authenticates.
  from: []
  # Peers that may reach the admin port, such as Prometheus. Empty: nobody. Probes need no entry.
  metricsFrom: []
  # Labels of other pods in this namespace that only this gateway may reach, such as [{app: wiki}].
  upstreams: []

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
  # Further containers. Unless they say otherwise, they are confined and drained as the backend is.
  containers: []
  # These run before the gateway starts, and are confined likewise.
  initContainers: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

# On the Deployment itself.
deploymentAnnotations: {}

# Names every object. Default: the release's name, and under an alias <release>-<alias>.
fullnameOverride: ""
