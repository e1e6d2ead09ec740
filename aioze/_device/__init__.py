"""`Device`, which ties the layers below together."""
