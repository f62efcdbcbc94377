"""One module for each layout of data. `base.Format` says what each has to do."""
