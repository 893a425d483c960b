"""PyTorch models: traced with torch.export, pruned as ATen programs, and written back into the original module."""
