import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis

pytest_plugins = ["shardprop.pytest_plugin"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
