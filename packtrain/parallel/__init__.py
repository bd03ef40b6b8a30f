"""Spreading a model over processes: FSDP, and tensor, pipeline and context parallelism."""
