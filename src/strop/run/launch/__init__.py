"""Start the roles of a run as processes, on this machine or on a cluster, and supervise them."""
