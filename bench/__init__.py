"""Measurements that take too long, or are too noisy, for the tests. `./run bench --help` lists them."""
