"""From a data set to a verified ranking of loaders, each at its own best settings."""
