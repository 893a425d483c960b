"""Layer activations and their statistics on the calibration set."""
