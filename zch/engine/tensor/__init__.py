"""Rows in torch tensors, on a GPU or the CPU: the torch and fbgemm backends."""
