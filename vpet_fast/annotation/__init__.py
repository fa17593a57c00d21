"""Getting labels: `suggest`, and all that stands behind the page of `label`."""
