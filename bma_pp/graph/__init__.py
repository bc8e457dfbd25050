"""The only code that reads PyTensor graphs: it turns a PyMC model into arrays and structure."""
