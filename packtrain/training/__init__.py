"""What stands around a script's loop: the summary, the log, checkpoints and evaluation."""
