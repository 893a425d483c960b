"""Format-independent quantization numerics."""
