{{- if .Values.httpRoute.enabled }}
{{- $route := .Values.httpRoute }}
{{- $prefix := include "seatgate.prefix" . }}
{{- $filters := $route.filters | default list }}
{{- $rules := list (dict "paths" (list ($prefix | default "/")) "filters" $filters) }}
{{- if $prefix }}
  {{- if not (include "seatgate.keptPrefix" .) }}
    {{- $strip := dict "path" (dict "type" "ReplacePrefixMatch" "replacePrefixMatch" "/") }}
    {{- $_ := set (first $rules) "filters" (append $filters (dict "type" "URLRewrite" "urlRewrite" $strip)) }}
  {{- end }}
  {{- /* Clients look for metadata at the host's root, with the prefix at the end. */}}
  {{- $documents := list (print "/.well-known/oauth-protected-resource" $prefix) }}
  {{- if .Values.config.sign_in }}
    {{- $documents = append $documents (print "/.well-known/oauth-authorization-server" $prefix) }}
  {{- end }}
  {{- $rules = append $rules (dict "paths" $documents "filters" $filters) }}
{{- end -}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "seatgate.metadata" . | nindent 2 }}
    {{- with $route.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $route.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
# The API's defaults are spelled out, or a GitOps tool would see a difference for ever.
spec:
  parentRefs:
    {{- range $route.parentRefs }}
    - {{ mergeOverwrite (dict "group" "gateway.networking.k8s.io" "kind" "Gateway") . | toJson }}
    {{- end }}
  hostnames: [{{ include "seatgate.publicHost" . | quote }}]
  rules:
    {{- range $rules }}
    - matches:
        {{- range .paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      {{- with .filters }}
      filters:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $route.timeout }}
      timeouts:
        request: {{ quote . }}
      {{- end }}
      backendRefs:
        - group: ""
          kind: Service
          name: {{ include "seatgate.name" $ | quote }}
          port: {{ int $.Values.service.port }}
          weight: 1
    {{- end }}
{{- end }}
