"""Reports what the engine is doing, as Prometheus metrics and as a periodic log line."""
