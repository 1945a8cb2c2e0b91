"""The few protocol buffers that are read and written here, described without the libraries that own them."""

import functools
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

Schema = Mapping[str, Mapping[int, str]]
"""For each message, its fields by number: a type, which may be a list, and a name."""

_EXAMPLE: Schema = {
    "Strings": {1: "bytes[] value"},
    "Floats": {1: "float[] value"},
    "Ints": {1: "int64[] value"},
    "Feature": {1: "Strings strings", 2: "Floats floats", 3: "Ints ints"},
    "Entry": {1: "bytes key", 2: "Feature value"},
    "Features": {1: "Entry[] feature"},
    "Example": {1: "Features features"},
}
_EVENT: Schema = {
    "Tensor": {1: "int32 dtype", 8: "bytes[] string_val"},
    "Plugin": {1: "string plugin_name"},
    "Metadata": {1: "Plugin plugin_data"},
    "Value": {1: "string tag", 2: "float simple_value", 8: "Tensor tensor", 9: "Metadata metadata"},
    "Summary": {1: "Value[] value"},
    "SessionLog": {1: "int32 status"},
    "Event": {
        1: "double wall_time",
        2: "int64 step",
        3: "string file_version",
        5: "Summary summary",
        7: "SessionLog session_log",
    },
}
DT_STRING = 7
SESSION_START = 1


@functools.cache
def example_class() -> Any:
    """With the wire format of `tf.train.Example`."""
    return _classes(_EXAMPLE)["meshloom.Example"]


@functools.cache
def event_class() -> Any:
    """With that of TensorBoard's `Event`."""
    return _classes(_EVENT)["meshloom.Event"]


def _classes(schema: Schema) -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    # The second syntax, because the third would leave out a value that is 0.
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", package="meshloom", syntax="proto2")
    for message, fields in schema.items():
        descriptor = file.message_type.add(name=message)
        for number, declaration in fields.items():
            kind, name = declaration.replace("[]", "").split()
            label = field.LABEL_REPEATED if "[]" in declaration else field.LABEL_OPTIONAL
            added = descriptor.field.add(name=name, number=number, label=label)
            if kind in schema:
                added.type_name = kind
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])
