from tests.launchers.contract import Contract
from tests.support.clusters.ray import ray_cluster


class TestRay(Contract):
    start = ray_cluster
    soaks = (
        "test_the_run_outlives_its_supervisor_a_worker_and_a_node",
        "test_a_workers_error_reaches_the_user",
    )
