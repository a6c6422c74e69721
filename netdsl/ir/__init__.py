"""The intermediate representation: a solved, immutable network that every analysis and back end reads."""
