"""The parts of `packtrain bench all`, which times whole jobs as a user starts them."""
