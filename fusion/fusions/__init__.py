"""The kinds of fusion, a file for each. `protocol` says what a kind is, and `registry` lists them."""
