"""Works out, once a program has failed, what would mend it."""
