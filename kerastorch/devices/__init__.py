"""Where a model runs, in what precision, and over how many processes."""
