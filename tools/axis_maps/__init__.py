"""Derives axis maps from transformers, and proves them with the axtree command. See docs/deriving-maps.md."""
