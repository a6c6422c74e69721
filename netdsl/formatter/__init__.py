"""The formatter: tokens -> pieces -> spacing -> wrapping -> the whole program."""
