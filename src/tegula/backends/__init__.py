"""From tile IR to something that runs."""
