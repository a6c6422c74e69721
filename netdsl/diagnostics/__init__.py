"""Problems in a program as plain data, and their rendering."""
