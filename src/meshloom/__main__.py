from meshloom.cli.script import run_and_exit

raise SystemExit(run_and_exit())
