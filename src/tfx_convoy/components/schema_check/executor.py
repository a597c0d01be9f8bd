"""TFX's ExampleValidator, which here ends the run if it finds anything."""

from tensorflow_metadata.proto.v0 import anomalies_pb2
from tfx.components.example_validator import executor as stock
from tfx.types import artifact_utils

from tfx_convoy.components.shared import Artifacts, Properties
from tfx_convoy.errors import InputError
from tfx_convoy.storage import Store


class Executor(stock.Executor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        super().Do(input_dict, output_dict, exec_properties)
        output = Store(artifact_utils.get_single_uri(output_dict["anomalies"]))
        findings: dict[str, str] = {}
        for name in output.files(""):
            anomalies = anomalies_pb2.Anomalies.FromString(output.read(name))
            findings |= {key: info.description for key, info in anomalies.anomaly_info.items()}
            if anomalies.HasField("dataset_anomaly_info"):
                findings["all rows"] = anomalies.dataset_anomaly_info.description
        if findings:
            lines = (f"{feature}: {text.strip()}" for feature, text in sorted(findings.items()))
            raise InputError("\n  ".join(["the data breaks its schema; mend one of them:", *lines]))
