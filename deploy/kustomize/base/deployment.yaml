apiVersion: apps/v1
kind: Deployment
metadata:
  name: mcp
spec:
  # Each Memory Core has its own graph, and two must not open the same one.
  replicas: 1
  strategy:
    type: Recreate
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: gateway
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: gateway
          image: seatgate
          # This makes it a native sidecar.
          restartPolicy: Always
          args: [serve, --config, /etc/seatgate/seatgate.toml]
          ports:
            - name: mcp
              containerPort: 8080
            - name: admin
              containerPort: 9090
          # Not /readyz: the backend starts after this probe, and must not wait for an identity provider.
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 3
          # Clients must give up their kept-alive connections while this pod can still answer on them.
          lifecycle:
            preStop:
              exec:
                command: [seatgate, drain]
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # No subPath for these two, because such a mount never sees an update.
          volumeMounts:
            - {name: config, mountPath: /etc/seatgate, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/seatgate, readOnly: true}
            # For the drafts of `backup` and `restore`, which the backend must not see.
            - {name: gateway-tmp, mountPath: /tmp}
            # User pins and blocks live, and are backed up, with the data that they guard. The gateway sees only them.
            - {name: data, mountPath: /var/lib/seatgate, subPath: seatgate}
      containers:
        - name: backend
          image: backend
          envFrom:
            - configMapRef: {name: backend}
          # The kubelet's own TCP probe cannot reach a server on loopback.
          startupProbe:
            exec:
              command: [node, -e, "net.connect(process.env.MCP_HTTP_PORT, '127.0.0.1', process.exit)"]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            exec:
              command: [node, -e, "net.connect(process.env.MCP_HTTP_PORT, '127.0.0.1', process.exit)"]
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [node, -e, "net.connect(process.env.MCP_HTTP_PORT, '127.0.0.1', process.exit)"]
            periodSeconds: 30
            timeoutSeconds: 5
          # Kubernetes stops a sidecar last, so it is the backend that has to wait for calls in flight.
          lifecycle:
            preStop:
              sleep: {seconds: 20}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            # An empty folder over the gateway's, so that the backend can neither read nor replace blocks and pins.
            - {name: gateway-state-mask, mountPath: /data/seatgate, readOnly: true}
      volumes:
        - name: config
          configMap: {name: seatgate}
        - name: secrets
          secret:
            secretName: seatgate
            defaultMode: 288 # 0440
        - name: data
          persistentVolumeClaim: {claimName: mcp}
        - name: tmp
          emptyDir: {}
        - name: gateway-tmp
          emptyDir: {}
        - name: gateway-state-mask
          emptyDir: {}
