# An example overlay: two replicas of another MCP server, which keeps sessions in memory and no data.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, redis.yaml]
# The names that you gave them.
images:
  - {name: seatgate, newName: seatgate, newTag: 0.3.0}
  - {name: backend, newName: my-mcp-server, newTag: 1.0.0}
configMapGenerator:
  - name: seatgate
    behavior: replace
    files: [seatgate.toml]
    options:
      disableNameSuffixHash: true
  - name: backend
    behavior: replace
    literals: [PORT=8000]
patches:
  - path: patch.yaml
