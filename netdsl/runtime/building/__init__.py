"""From a network to its model: the generated code is run, and the weights get their memory."""

# Its hook also serves models that are unpickled, which import nothing else of it.
from netdsl.runtime.building import adapters as adapters
