"""`--html`: a report and a profile as one page, which loads nothing else."""
