"""Lets `python -m rorqual` run the `rorqual` command."""

from rorqual.cli.main import main

raise SystemExit(main())
