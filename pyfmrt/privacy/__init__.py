"""Learning under differential privacy. docs/privacy.md states the guarantee."""
