"""What crosses between processes and machines: calls, and folders of files."""
