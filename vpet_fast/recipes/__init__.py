"""The recipes: which jobs a sweep runs, and in what order."""
