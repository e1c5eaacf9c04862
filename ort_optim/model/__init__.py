"""Read an inference model, recover what training needs of it, and write it again."""
