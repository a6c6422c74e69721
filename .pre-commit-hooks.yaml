- id: netdsl-check
  name: netdsl check
  description: Prove the shapes of every network in the repository, or under the folders in `args`.
  entry: netdsl check --quiet
  language: python
  files: \.net$
  # A change to a file of blocks can break the unchanged files that import it.
  pass_filenames: false

- id: netdsl-fmt
  name: netdsl fmt
  description: Format .net files.
  entry: netdsl fmt
  language: python
  files: \.net$
