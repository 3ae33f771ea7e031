"""SCTransform v1 and v2."""
