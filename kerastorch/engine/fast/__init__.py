"""The tuned paths, behind the step's interface."""
