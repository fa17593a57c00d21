"""From teachers' outputs to a student's targets: ensembling and label propagation."""
