"""The rules: each paper's arithmetic on one array, with no knowledge of trees or storage."""
