"""Where the loader meets datasets and samplers. Both sides import these, and not each other."""
