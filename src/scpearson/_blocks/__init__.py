"""Running a function over the row blocks of any container.

A *block* is some rows of one or more matrices, and a *part* is one matrix's share of it. A *band*
is the rows of one Dask chunk, and a *tile* is a band in compact form.
"""
