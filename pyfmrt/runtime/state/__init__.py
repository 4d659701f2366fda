"""What the learner must not lose in a crash."""
