"""The second front end: from a torch module to a program. It starts at `importing.py`."""
