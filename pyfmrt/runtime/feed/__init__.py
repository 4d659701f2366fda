"""Versions of a model, from the learner to the replicas."""
