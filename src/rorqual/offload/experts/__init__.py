"""The expert cache, which keeps the most used routed experts on the GPU and the others in host memory."""
