"""One module or package for each study; names that start with `_` are helpers.

The module `my_study` runs as `python -m experiments my-study`. It has:

- a docstring, whose first line goes into the listing;
- `run(options) -> dict`, which computes the results. They are saved as JSON, with arrays as lists.
  `options.quick` asks for a run of seconds without the network;
- `report(results, folder)`, which prints tables and draws figures from the saved results;
- optionally `add_arguments(parser)`.
"""
