"""The grammar of `.net` files, read as data."""
