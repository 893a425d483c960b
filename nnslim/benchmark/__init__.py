"""The latency measurement protocol and speed-up intervals."""
