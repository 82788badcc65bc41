{{- define "seatgate.gateway" -}}
{{- $gateway := .Values.gateway -}}
name: gateway
image: {{ $gateway.image | quote }}
imagePullPolicy: {{ $gateway.imagePullPolicy }}
# This makes it a native sidecar.
restartPolicy: Always
args: [serve, --config, /etc/seatgate/seatgate.toml]
{{- with $gateway.env }}
env:
  {{- include "seatgate.env" . | trim | nindent 2 }}
{{- end }}
ports:
  - name: mcp
    containerPort: {{ int $gateway.port }}
  - name: admin
    containerPort: {{ int $gateway.adminPort }}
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
resources:
  {{- toYaml $gateway.resources | nindent 2 }}
securityContext:
  {{- include "seatgate.securityContext" true | nindent 2 }}
volumeMounts:
  - name: config
    mountPath: /etc/seatgate
    readOnly: true
  {{- if include "seatgate.hasState" . }}
  # User pins and grants live, and are backed up, with the data that they guard. The gateway sees only them.
  - name: data
    mountPath: /var/lib/seatgate
    subPath: seatgate
  {{- end }}
  {{- with include "seatgate.gatewaySecrets" . | fromJsonArray }}
  {{- include "seatgate.secretMounts" . | trim | nindent 2 }}
  {{- end }}
  {{- if $gateway.clusterCredentials }}
  - name: cluster
    mountPath: /run/cluster
    readOnly: true
  {{- end }}
  {{- with $gateway.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
