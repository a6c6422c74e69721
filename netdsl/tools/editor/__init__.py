"""The language server. `server` speaks the protocol, and each feature is a function of a `Document`."""
