"""The engine core: the step loop, the process that runs it for a server, and the checks made before it starts."""
