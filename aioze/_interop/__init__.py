"""Other libraries' work: the streams that it goes to, and the functions of a `Model`."""
