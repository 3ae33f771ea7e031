"""Saving an AnnData whose matrices may still be on disk."""
