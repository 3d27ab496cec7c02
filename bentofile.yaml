service: "service:svc"
# okazu adds the lock, the weights, the engine and itself.
include:
  - "/*.py"
