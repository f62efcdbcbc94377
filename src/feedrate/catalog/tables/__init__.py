"""From the text of a manifest to typed columns."""
