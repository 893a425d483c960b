"""Generated model inputs, for tracing, timing and data-free calibration."""
