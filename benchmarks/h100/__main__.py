"""Estimates the training step's speed on H100s, with no GPU: `make h100-estimate ARGS=--help`."""

import sys

import isolation

if reason := isolation.obstacle():
    sys.exit(f"The estimate {reason}.")
sys.exit(isolation.run_python(isolation.HERE / "models.py", *sys.argv[1:]).returncode)
