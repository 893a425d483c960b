"""The trimmed ℓ1 penalty (Yun et al., ICML 2019), for torch tensors and as scikit-learn estimators."""
