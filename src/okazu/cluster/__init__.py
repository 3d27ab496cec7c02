"""The same API and runner as Ray Serve replicas. Nothing else imports Ray."""
