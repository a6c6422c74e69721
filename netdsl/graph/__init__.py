"""The solved network, which every report and back end reads."""
