"""The private parts of tf.data. test_shared_input.py pins each against plain iteration."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import dataset_pb2, tensor_pb2
from tensorflow.python.data.util import structure
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

from tfx_convoy.training.patching import wrapping

_MAKES_A_DATASET = re.compile(r"(?!.*_from_dataset|reduce_|save_|register_)(\w+)_dataset(_v\d)?")
_COUNT = b"epoch_num_random_samples"
_LENGTH = re.compile(rb"\A[\x80-\xff]*[\x00-\x7f]")

Recorder = Callable[[str, Callable[..., Any], dict[str, Any]], Any]
"""Takes the kind of a dataset, its op and the op's arguments, and returns its variant tensor."""


@contextlib.contextmanager
def datasets_made_by(recorder: Recorder) -> Iterator[None]:
    """Every dataset comes from one of these ops, whichever class or library asks for it."""

    def make(kind: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return recorder(kind, op, inspect.signature(op).bind(*args, **kwargs).arguments)

    with contextlib.ExitStack() as stack:
        for module in (gen_dataset_ops, gen_experimental_dataset_ops):
            for match in filter(None, map(_MAKES_A_DATASET.fullmatch, dir(module))):
                stack.enter_context(wrapping(module, match[0], functools.partial(make, match[1])))
        yield


def before_any_shuffle(state: bytes) -> bytes:
    """Return a shuffle's stored iterator with its count of drawn seeds set to zero."""
    whole = tensor_pb2.TensorProto.FromString(state)
    whole.ClearField("tensor_content")
    for variant in tf.unstack(tf.io.parse_tensor(state, tf.variant)):
        content = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(variant).numpy())
        whole.variant_val.add().ParseFromString(_LENGTH.sub(b"", content.tensor_content))
    for part in (each for each in whole.variant_val if _COUNT in each.metadata):
        (packed,) = part.tensors
        listing = dataset_pb2.CompressedElement.FromString(packed.variant_val[0].metadata)
        tensors = tf.raw_ops.UncompressElement(
            compressed=tf.io.parse_tensor(packed.SerializeToString(), tf.variant),
            output_types=[each.dtype for each in listing.component_metadata],
            output_shapes=[None] * len(listing.component_metadata),
        )
        place = next(n for n, key in enumerate(part.metadata.split(b"@@")[1:]) if _COUNT in key)
        tensors[place] = tf.zeros_like(tensors[place])
        changed = tf.raw_ops.CompressElement(components=tensors)
        packed.ParseFromString(tf.io.serialize_tensor(changed).numpy())
    return bytes(whole.SerializeToString())


def flat_specs(element_spec: Any) -> list[tf.TensorSpec]:
    """List the tensors that an element is for tf.data's ops, where a sparse tensor is one."""
    specs = structure.get_flat_tensor_specs(element_spec)
    return [tf.TensorSpec(each.shape, each.dtype) for each in specs]


def converted(element: Any, element_spec: Any) -> Any:
    """Make tensors of what a generator has yielded, as `from_generator` does."""
    try:
        tensors = structure.normalize_element(element, element_spec)
        found = structure.type_spec_from_value(tensors)
    except (TypeError, ValueError) as error:
        raise TypeError(f"a batch does not have the form {element_spec}: {error}") from error
    if not structure.are_compatible(found, element_spec):
        raise TypeError(f"a batch has the form {found}, and the first ones had {element_spec}")
    return tensors


def flat(element: Any) -> list[Any]:
    return list(structure.to_tensor_list(structure.type_spec_from_value(element), element))


def structured(element_spec: Any, tensors: list[Any]) -> Any:
    return structure.from_compatible_tensor_list(element_spec, tensors)
