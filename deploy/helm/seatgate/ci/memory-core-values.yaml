# Memory Core for agents with seat tokens. The Secret "seatgate" holds registry.json and gateway.secret.
gateway:
  image: seatgate:0.3.0 # the name that you gave it
  secrets: [seatgate]
backend:
  image: memory-core:13.1.0 # likewise
sharedSecret:
  name: seatgate
config:
  seats:
    plane: production
    registry: /run/secrets/seatgate/registry.json
