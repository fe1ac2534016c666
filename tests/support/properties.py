from hypothesis import HealthCheck, settings

# The same examples on every run, and no limits that depend on the machine's speed.
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
