"""Loading and saving, by way of this process (local_*) or on the workers' own disks (remote_*)."""
