"""What people run on a checked network: the commands, the language server, pictures and sizing."""
