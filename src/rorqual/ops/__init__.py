"""One module per operation. Each is written in torch; its GPU launcher has the same name in `kernels`."""
