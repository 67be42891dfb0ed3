"""The `rorqual` command. Each subcommand's module parses its flags, and then calls into the rest of the package."""
