"""Read and write logs, keys, task files and TenSet's folders."""
