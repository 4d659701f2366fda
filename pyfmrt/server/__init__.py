"""`pyfmrt serve`: a supervisor, workers that answer HTTP from a Replica, and a learner that holds a Runtime."""
