service: "service:svc"
# Of the Python files, okazu keeps those that the service imports. It adds the lock, the weights,
# the engine and itself. Name here any other file that the service reads.
include:
  - "*.py"
