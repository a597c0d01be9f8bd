import ml_metadata
from ml_metadata.proto import metadata_store_pb2


def artifacts(root, type_name):
    """The live artifacts that ML Metadata has for the pipeline under `root`, oldest first."""
    config = metadata_store_pb2.ConnectionConfig(sqlite={"filename_uri": str(root / "metadata.db")})
    found = ml_metadata.MetadataStore(config).get_artifacts_by_type(type_name)
    return sorted((a for a in found if a.state == a.LIVE), key=lambda artifact: artifact.id)
