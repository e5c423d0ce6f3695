"""What lifts a rule on one array to a compiled step on a tree."""
