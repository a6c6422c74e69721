"""Pictures of a network: `drawing` decides what one shows, and `mermaid` and `dot` write it down."""
