"""Access to the machine: the GPU's capabilities, CUDA streams and events, host memory, and copies to the device."""
