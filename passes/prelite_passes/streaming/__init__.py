"""This package rewrites a model so that it takes its sequence in chunks.

`time_analysis` follows the time axis through the graph and applies a streaming rule to each op. A
rule says how the op's results depend on time, and lists the edits that the op needs. `rewrite`
applies those edits once the whole model is known to stream. `attention` has the rules for positions
and for causal attention.

A *step* is one entry along the time axis, and a *chunk* is the steps of one call. *The model* is
the source, which takes the whole sequence, and *the stream* is its rewritten form.
"""
