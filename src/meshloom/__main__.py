from meshloom.cli.main import main

raise SystemExit(main())
