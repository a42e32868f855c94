"""Newton's method for a linear layer on fixed features, from sums over the clients' rows.

The layer's `parameters` are one float64 matrix of the shape (outputs, features + 1), whose last
column is the intercept.
"""
