"""A model at one instant, and its bytes."""
