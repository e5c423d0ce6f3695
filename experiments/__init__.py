"""Studies that use sgdx on real data: `python -m experiments --list`."""
