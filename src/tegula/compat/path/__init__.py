"""A folder for `sys.path`, through which child processes find the alias too."""
