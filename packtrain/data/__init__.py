"""From files to records, examples, packed rows and micro-batches."""
