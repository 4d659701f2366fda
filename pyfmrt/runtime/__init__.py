"""Durable online learning, and replicas that follow it. docs/deployment.md is the manual."""
