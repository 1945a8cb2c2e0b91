from meshloom.cli import main

raise SystemExit(main())
