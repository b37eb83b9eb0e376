"""Objects as plain values, for checkpoints, config files and the command line."""
