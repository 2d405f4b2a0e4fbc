"""Rewrites that leave out work, which pays in every runtime. Each file is one family."""
