{{- if .Values.ingress.enabled }}
{{- $host := regexReplaceAll ":[0-9]+$" (urlParse .Values.publicUrl).host "" -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
  {{- with .Values.ingress.annotations }}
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
          # The whole host, because OAuth discovery is under /.well-known, and sign-in under /oauth.
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "seatgate.name" . | quote }}
                port: {name: mcp}
{{- end }}
