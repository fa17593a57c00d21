"""From teachers' outputs to a student's targets and head: ensembling, the neighbour graph, and refinement."""
