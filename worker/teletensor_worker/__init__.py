"""The teletensor worker daemon. Its command line and wire protocol are public; this code is not."""
