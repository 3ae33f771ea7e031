"""The statistics, each as: summarise a block, add the summaries, finish."""
