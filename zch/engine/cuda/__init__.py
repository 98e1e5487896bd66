"""The native backend on a GPU, and the launch code of the kernels in csrc/cuda/."""
