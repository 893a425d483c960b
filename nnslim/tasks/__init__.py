"""One module for each output type: postprocessing, metrics and distillation loss."""
