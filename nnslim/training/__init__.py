"""The training loop, with its datasets, distillation losses, optimizers and regularizers."""
