"""A run folder and its readers: results, the model file, pseudo-labels, the report and predictions."""
