from pathlib import Path

import ml_metadata
from ml_metadata.proto import metadata_store_pb2
from tfx.types import Channel, standard_artifacts

from tests.support.runs import CHECKOUT
from tfx_convoy.config.deployment import Deployment, being_compiled
from tfx_convoy.pipelines.remote.compiler import compile_pipeline
from tfx_convoy.pipelines.runner import load_pipeline


def channel(type_name):
    return Channel(type=getattr(standard_artifacts, type_name))


def new_artifact(folder, type_name, execution=1, root="root [1]"):
    made = getattr(standard_artifacts, type_name)()
    made.uri = str(folder / root / "Component" / type_name / str(execution))
    Path(made.uri).mkdir(parents=True)
    return made


def artifacts(root, type_name):
    """The live artifacts that ML Metadata has for the pipeline under `root`, oldest first."""
    config = metadata_store_pb2.ConnectionConfig(sqlite={"filename_uri": str(root / "metadata.db")})
    found = ml_metadata.MetadataStore(config).get_artifacts_by_type(type_name)
    return sorted((a for a in found if a.state == a.LIVE), key=lambda artifact: artifact.id)


DATA = {"data_dir": "gs://bucket/data"}


def deployment(target="kubeflow", **changes):
    return Deployment(
        **{"target": target, "image": "example.invalid/i", "root": "gs://bucket/r"} | changes
    )


def compiled_example(name, target, parameters=DATA, **changes):
    where = deployment(target, **changes)
    token = being_compiled.set(where)
    try:
        return compile_pipeline(
            load_pipeline(CHECKOUT / f"pipelines/{name}/pipeline.py", parameters), where
        )
    finally:
        being_compiled.reset(token)
