"""One way to run a function over blocks of rows, wherever the matrix lives."""
