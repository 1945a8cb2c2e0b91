"""RunConfig, its sections, config files, and which settings may change on a resume."""
