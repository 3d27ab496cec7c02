service: "service:svc"
include:
  - service.py
  - okazu.lock
