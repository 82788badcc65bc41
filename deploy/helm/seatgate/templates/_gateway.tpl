{{/* Takes volume mounts. */}}
{{- define "seatgate.mountsTmp" -}}
{{ range . }}{{ if eq (clean .mountPath) "/tmp" }}true{{ end }}{{ end }}
{{- end }}

{{- define "seatgate.gateway" -}}
{{- $gateway := .Values.gateway -}}
name: gateway
image: {{ $gateway.image | quote }}
imagePullPolicy: {{ $gateway.imagePullPolicy }}
{{- if include "seatgate.isSidecar" . }}
# This makes it a native sidecar.
restartPolicy: Always
{{- end }}
args: [serve, --config, /etc/seatgate/seatgate.toml]
{{- /* As in the image, for one that is built on another base. Commands under `kubectl exec` read them too. */}}
{{- $env := dict "SEATGATE_CONFIG" "/etc/seatgate/seatgate.toml" "SEATGATE_STATE_VOLUME" "/var/lib/seatgate" }}
env:
  {{- include "seatgate.env" (mergeOverwrite $env ($gateway.env | default dict)) | trim | nindent 2 }}
{{- with $gateway.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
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
# Clients must give up their kept-alive connections while this pod can still answer on them.
lifecycle:
  preStop:
    exec:
      command: [seatgate, drain]
resources:
  {{- toYaml $gateway.resources | nindent 2 }}
securityContext:
  {{- include "seatgate.securityContext" true | nindent 2 }}
volumeMounts:
  - name: config
    mountPath: /etc/seatgate
    readOnly: true
  {{- if not (include "seatgate.mountsTmp" $gateway.volumeMounts) }}
  # For the drafts of `backup` and `restore`, which the backend must not see.
  - name: gateway-tmp
    mountPath: /tmp
  {{- end }}
  {{- if include "seatgate.hasState" . }}
  # User pins, blocks and grants live, and are backed up, with the data that they guard. The gateway sees only them.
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
