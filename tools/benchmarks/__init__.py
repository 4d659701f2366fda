"""The sections of tools/bench. Each is a module with `run(report)`."""
