"""What each operator computes on one rank. A kernel adds its calls to the generated graph."""
