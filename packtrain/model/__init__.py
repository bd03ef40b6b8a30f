"""Opening, adapting, checking and saving a transformers model, and its loss."""
