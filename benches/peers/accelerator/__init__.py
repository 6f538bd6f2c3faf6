"""GPU benchmarks against JAX and PyTorch: a Llama with 1B parameters, long attention, and transfers."""
