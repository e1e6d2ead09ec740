"""One file for each kind of command, and the calls that submit them."""
