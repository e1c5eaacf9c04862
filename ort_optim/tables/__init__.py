"""Tables outside the graph: raw ids, growth, and rows that are fetched for each batch."""
