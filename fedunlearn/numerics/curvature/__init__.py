"""Curvature of a task's loss: Hessian diagonals and Kronecker factors."""
