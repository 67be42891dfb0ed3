from rorqual.cli.main import main

raise SystemExit(main())
