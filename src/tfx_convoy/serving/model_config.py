"""One model's entry in TF Serving's model config file, which other models may share."""

import posixpath
from collections.abc import Iterable

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from tfx_convoy import storage
from tfx_convoy.errors import InputError
from tfx_convoy.storage import MissingFileError, Store, lock


def read_config(url: str) -> ModelServerConfig:
    """Return an empty list of models if there is no such file."""
    config = ModelServerConfig()
    try:
        text_format.Parse(Store(url).read("").decode("utf-8-sig"), config)
    except MissingFileError:
        pass
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{url} is not a TF Serving model config: {error}; mend it") from None
    if config.HasField("custom_model_config"):
        raise InputError(f"{url} has a custom_model_config; name a file with a model_config_list")
    config.model_config_list.SetInParent()
    return config


class ConfigEntry:
    def __init__(self, url: str, name: str, base_path: str, *, is_shared: bool) -> None:
        self.url = url
        self._name = name
        self._base_path = base_path
        self._is_shared = is_shared

    def labels(self) -> dict[str, int]:
        entry = self._find(read_config(self.url))
        return dict(entry.version_labels) if entry else {}

    def write(self, labels: dict[str, int], also_loaded: Iterable[int] = ()) -> None:
        """Name the versions one by one, so that no server opens a folder that is still filling."""
        folder, file = posixpath.split(self.url)
        with lock.locked(f"{folder}/{storage.HIDDEN}/{file}.lock", folder) as store:
            config = read_config(self.url)
            models = config.model_config_list.config
            entry = self._find(config) or models.add(name=self._name, model_platform="tensorflow")
            entry.base_path = self._base_path
            versions = sorted({*labels.values(), *also_loaded})
            entry.model_version_policy.specific.versions[:] = versions
            entry.version_labels.clear()
            entry.version_labels.update(labels)
            if not versions:
                models.remove(entry)
            store.write(file, text_format.MessageToBytes(config))

    def _find(self, config: ModelServerConfig) -> ModelConfig | None:
        for entry in config.model_config_list.config:
            if entry.name != self._name:
                continue
            if self._is_shared and entry.base_path.rstrip("/") != self._base_path.rstrip("/"):
                raise InputError(
                    f"{self.url} serves {self._name} from {entry.base_path}, not from "
                    f"{self._base_path}; give another model_name, or give that path as served_from"
                )
            return entry
        return None
