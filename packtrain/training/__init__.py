"""What stands around a script's loop: the plan, the log, checkpoints and evaluation."""
