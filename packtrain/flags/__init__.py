"""The flags that scripts share. Nothing here imports torch, so --help answers at once."""
