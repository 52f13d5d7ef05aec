"""What the library knows of Pyro's sites and parameters, and what it attaches to them."""
