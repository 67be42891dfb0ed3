"""The `rorqual` command: flags in, one call out."""
