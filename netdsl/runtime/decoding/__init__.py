"""Faster decoding for the models that netdsl builds, applied from outside to their plain generated code.

The generated code leaves every choice to its cache and its sampler, so the runtime only brings its own two.
"""
