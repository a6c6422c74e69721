"""From a network to its model: the generated code is run, and the weights get their memory."""
