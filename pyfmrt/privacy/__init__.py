"""Learning under differential privacy. docs/background/privacy.md states the guarantee."""
