"""The paper's experiments: `commands` runs the experiments that make its tables and figures."""
