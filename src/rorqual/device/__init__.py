"""What the engine needs of the machine: the GPU's capabilities, CUDA streams and events, host memory and copies."""
