"""Looking at a model and its training: summary, graph, plots, learning-rate search and layer statistics."""
