"""Durable online learning, and replicas that follow it. docs/background/runtime.md has the rules."""
