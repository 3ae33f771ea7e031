"""What is computed from a model, each as: summarise a block, add the summaries, finish."""
