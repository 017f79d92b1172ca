"""From a PyTorch module to an operator graph, each of whose operators carries its kernel."""
