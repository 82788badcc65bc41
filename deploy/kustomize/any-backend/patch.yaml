apiVersion: apps/v1
kind: Deployment
metadata:
  name: mcp
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      initContainers:
        - name: gateway
          # User pins and blocks on a volume of each pod's own would disagree, and be lost with it.
          volumeMounts:
            - {mountPath: /var/lib/seatgate, $patch: delete}
      containers:
        - name: backend
          startupProbe: {exec: null, tcpSocket: {port: 8000}}
          readinessProbe: {exec: null, tcpSocket: {port: 8000}}
          livenessProbe: {exec: null, tcpSocket: {port: 8000}}
      volumes:
        - name: data
          persistentVolumeClaim: null
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: mcp
spec:
  # A session lives in the replica that opened it.
  sessionAffinity: ClientIP
---
$patch: delete
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mcp
