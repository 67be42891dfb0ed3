"""The settings with which `rorqual launch` connects each coding agent to a server. Each agent has a module."""
