"""What the operating system gives: files, memory, worker processes and other machines."""
