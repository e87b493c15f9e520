"""One loop, one plan, one step and one update, for fit, evaluate and predict."""
