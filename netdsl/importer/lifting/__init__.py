"""Says each torch function in our operators. Importing a file here adds its rules to the table."""

from netdsl.importer.lifting import losses, recurrent  # noqa: F401
