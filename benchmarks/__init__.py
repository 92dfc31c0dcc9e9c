"""Speed and memory, side by side with other tools. `python -m benchmarks --help` lists the suites."""
