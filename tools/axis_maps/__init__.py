"""Derives axis maps from transformers, and proves them with the axtree command. See docs/deriving-maps.md.

To derive a map, `subject` builds tiny variants of a model type, `survey` finds the axes of each tensor, `blocks` finds
the fills, `draft` makes a map for each variant, and `derive` combines those maps. `ship` then writes the map with
`render`, tests it with `prove`, and has `demote` withdraw the claims that failed.
"""
