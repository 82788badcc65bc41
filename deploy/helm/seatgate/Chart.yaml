apiVersion: v2
name: seatgate
description: The Seatgate gateway in front of MCP servers, in its pod or elsewhere
type: application
version: 0.3.0
appVersion: 0.3.0
# Native sidecars and the preStop sleep action are both on by default from here.
kubeVersion: ">=1.30.0-0"
keywords: [mcp, authentication, sidecar]
