"""Rewrites that keep a file in XNNPACK, and on its fast kernels. Each file is one family."""
