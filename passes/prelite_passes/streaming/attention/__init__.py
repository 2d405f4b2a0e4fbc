"""This package streams positions and causal attention.

Attention computes a value for each *pair* of steps: a *query*, whose result is wanted, and a *key*,
which it looks at. Masks and position tables do not depend on the signal, only on the steps'
positions. Neither can be computed for the whole sequence, so each is built again for the positions
that a call needs.

| module | job |
|---|---|
| `forms`, `mask_inputs` | bring the graph into the forms that the rules know |
| `rules` | the streaming rules |
| `subgraph` | collects the nodes that compute a value from positions and sequences |
| `bounds`, `causality` | prove which keys a query cannot see |
| `plan` | leaves out the model's own masking, and finds the capacity |
| `emitter`, `products` | build the subgraph for a chunk of queries and the cached keys |
| `cache` | the states: a step counter, and the keys and values of earlier calls |
"""
