"""Faster decoding for the models that netdsl builds, applied from outside to their plain generated code.

The generated code leaves every choice about a step to its cache, so the runtime only brings its own cache.
"""
