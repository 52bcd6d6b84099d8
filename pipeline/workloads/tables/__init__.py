"""Tables with a row for each GEMM: a user's own, or the results of a benchmark tool."""
