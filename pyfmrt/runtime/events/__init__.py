"""Impressions and clicks, from the workers to the learner."""
