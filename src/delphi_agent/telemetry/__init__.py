"""What operators see: metrics, logs and traces. None of them holds a prompt or a secret."""
