{{- if .Values.ingress.enabled }}
{{- $host := include "seatgate.publicHost" . }}
{{- $prefix := include "seatgate.prefix" . }}
{{- $backend := dict "service" (dict "name" (include "seatgate.name" .) "port" (dict "name" "mcp")) }}
{{- $annotations := deepCopy (.Values.ingress.annotations | default dict) }}
{{- if contains "nginx" (.Values.ingress.className | default "") }}
  {{- /* Its own limits are 60 s and 1 MiB, below the gateway's. */}}
  {{- $_ := merge $annotations (dict "nginx.ingress.kubernetes.io/proxy-read-timeout" "600" "nginx.ingress.kubernetes.io/proxy-body-size" "4m") }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          # All of publicUrl, because OAuth discovery is under /.well-known, and sign-in under /oauth.
          - path: {{ $prefix | default "/" }}
            pathType: Prefix
            backend: {{ toJson $backend }}
          {{- if $prefix }}
          {{- $documents := empty .Values.config.sign_in | ternary list (list (print "oauth-authorization-server" $prefix)) }}
          {{- range include "seatgate.paths" . | fromJsonArray }}
            {{- $documents = append $documents (print "oauth-protected-resource" $prefix .) }}
          {{- end }}
          # Clients look for metadata at the host's root. Some controllers refuse a dot in the other path types.
          {{- range $documents }}
          - path: /.well-known/{{ . }}
            pathType: ImplementationSpecific
            backend: {{ toJson $backend }}
          {{- end }}
          {{- end }}
{{- end }}
