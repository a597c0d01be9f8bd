"""Turns the Pusher's artifacts into a push, and records it as the stock Pusher does."""

import posixpath
from pathlib import Path

import numpy as np
from tfx.components.pusher import executor as stock
from tfx.proto import pusher_pb2
from tfx.types import artifact_utils
from tfx.utils import path_utils, proto_utils

from tfx_convoy.components import lineage
from tfx_convoy.components.pusher.card import model_card
from tfx_convoy.components.shared import Artifacts, Properties, options_in, stored_url
from tfx_convoy.documents import Document, Settings, unchanged
from tfx_convoy.errors import InputError
from tfx_convoy.gate.models.skew import PROFILE
from tfx_convoy.run import rundir
from tfx_convoy.run.training_record import TRAINING_RECORD, TrainingRecord
from tfx_convoy.serving import promotion, requests
from tfx_convoy.serving.options import Promotion
from tfx_convoy.serving.registry import MODEL_CARD, WARMUP
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal
from tfx_convoy.system.scratch import scratch_folder


class PusherOptions(Settings, Document):
    migrations = (unchanged,)  # 2 has a platform

    promotion: Promotion


class Executor(stock.Executor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        options = options_in(exec_properties, PusherOptions)
        output = artifact_utils.get_single_instance(output_dict["pushed_model"])
        output.set_int_custom_property("pushed", 0)
        if not self.CheckBlessing(input_dict):
            return
        destination = pusher_pb2.PushDestination()
        proto_utils.json_to_proto(exec_properties["push_destination"], destination)
        if not destination.filesystem.base_directory:
            raise InputError("push_destination has no filesystem base_directory; give it one")

        model = stored_url(self.GetModelPath(input_dict), input_dict)
        base, run = (
            destination.filesystem.base_directory,
            self._context and self._context.pipeline_run_id,
        )
        origin = lineage.of_push(model, input_dict, run)
        name = options.promotion.model_name or posixpath.basename(base.rstrip("/"))
        extras = {MODEL_CARD: model_card(name, origin, lineage.verdict_in(input_dict))}
        if warmup := _warmup(Store(model), input_dict):
            extras[WARMUP] = warmup
        for blessing in (Store(each.uri) for each in input_dict.get("model_blessing", [])):
            extras |= {PROFILE: blessing.read(PROFILE)} if blessing.exists(PROFILE) else {}
        say = terminal.console().print
        pushed = promotion.push(model, base, options.promotion, say, lineage=origin, extras=extras)
        parent, folder = posixpath.split(output.uri.rstrip("/"))
        rundir.publish_model(Store(pushed.folder), "", Store(parent), folder)
        output.set_int_custom_property("pushed", 1)
        output.set_string_custom_property("pushed_destination", pushed.folder)
        output.set_string_custom_property("pushed_version", str(pushed.version))
        lineage.track_verdict(input_dict, pushed_to=pushed.folder)


def _warmup(model: Store, input_dict: Artifacts) -> bytes | None:
    """Return the checked requests, or else those from training, unless the model has its own."""
    for blessing in input_dict.get("infra_blessing", []):
        stamped = Store(path_utils.stamped_model_path(blessing.uri))
        if stamped.exists(WARMUP):
            return stamped.read(WARMUP)
    record = model.read_document(TRAINING_RECORD, TrainingRecord)
    if not (record and record.examples) or model.exists(WARMUP):
        return None
    inputs = {"examples": np.array(record.examples, object)}
    with scratch_folder() as (scratch, _):
        file = Path(scratch, "warmup")
        log = requests.prediction_log(record.signature, inputs, requests.recorded_outputs(record))
        requests.write_logs(str(file), [log])
        return file.read_bytes()
