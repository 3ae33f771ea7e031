"""Reading arguments out of an AnnData, and writing results into it."""
