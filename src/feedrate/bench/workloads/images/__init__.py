"""Image classification and detection."""
