"""The benchmarks. Only this folder may import a script."""
