"""The interpreter, CompiledModel and Micro: what each takes, and how to run it."""
