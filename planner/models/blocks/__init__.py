"""The blocks that families are made of, each read from a config.

A block's reader takes the config and a layer's index, and returns the block's shape and tensors.
"""
