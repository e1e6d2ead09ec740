"""Commands, the order among them, and the engines that run them."""
