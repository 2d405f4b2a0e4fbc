"""Options, the stages of a conversion, its attempts and its report."""
