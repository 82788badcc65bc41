# What the replicas share: user blocks, and any pins, grants and rate counts. If you have a Redis, name it instead.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mcp-redis
spec:
  serviceName: mcp-redis
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: redis
      app.kubernetes.io/instance: mcp
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: redis:8
          # A block must survive a crash. It has no password, so the policy below is its guard.
          args: [--appendonly, "yes", --appendfsync, always, --protected-mode, "no"]
          readinessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
---
apiVersion: v1
kind: Service
metadata:
  name: mcp-redis
spec:
  selector:
    app.kubernetes.io/name: redis
    app.kubernetes.io/instance: mcp
  ports:
    - {name: redis, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mcp-redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: redis
      app.kubernetes.io/instance: mcp
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 6379
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: seatgate
              app.kubernetes.io/instance: mcp
