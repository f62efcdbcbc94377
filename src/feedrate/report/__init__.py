"""Tables, charts, pages, progress and versioned JSON. It knows no feature: each has its view."""
