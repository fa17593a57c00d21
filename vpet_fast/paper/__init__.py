"""The paper's experiments: `commands` runs the views that make its tables and figures."""
