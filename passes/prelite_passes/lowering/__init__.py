"""Rules for the ops that TFLite lacks or gets wrong, in one file for each family."""
