"""`row_grad`: gradients of embedding tables that hold only the rows a batch looks up."""
