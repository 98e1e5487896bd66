"""Models, training loops and benchmarks, on top of the public interface."""
