"""Every layer runs as a chain of steps in C++, through one autograd function and one pair of operators."""
