"""Rules that write newer ops with older ones. `fit_to_release` says when they apply."""
