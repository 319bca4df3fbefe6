"""Small random damage to bytes and to models."""

import onnx
from google.protobuf.descriptor import FieldDescriptor

INTEGERS = [0, 1, 2, 3, 7, 9, 11, -1, -2, -5, 100, 2**31 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e30, float("inf"), float("nan")]


def damaged_bytes(data, random):
    """Near either end, where the structure of a file lies."""
    at = random.choice([1, -1]) * random.randrange(min(len(data), random.choice([100, 1000]))) % len(data)
    noise = random.randbytes(1)
    return random.choice([data[:at], data[:at] + data[at + 1 :], *[data[:at] + noise + data[at + 1 :]] * 6])


def damaged_model(model, random, operators):
    """A copy with a changed attribute, type, shape, constant, port count, name, operator or opset."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for _ in range(random.choice([1, 1, 2])):
        fields = list(_fields(copy))
        words = [getattr(owner, field.name) for owner, field in fields if field.name == "name"]
        # By kind first, so that the many dimensions of a model do not crowd out its few attributes.
        kind = random.choice(sorted({field.full_name for _, field in fields}))
        owner, field = random.choice([entry for entry in fields if entry[1].full_name == kind])
        _change(owner, field, random, operators if field.name == "op_type" else ["", "other", *words])
    return copy


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in value if hasattr(value, "append") else [value]:
                yield from _fields(inner)


def _change(owner, field, random, words):
    value = getattr(owner, field.name)
    if hasattr(value, "append"):
        index, action = random.randrange(len(value)), random.choice(["drop", "repeat", "set", "set"])
        if action == "drop":
            del value[index]
        elif action == "repeat" or field.type == FieldDescriptor.TYPE_MESSAGE:
            value.append(value[index])
        else:
            value[index] = _other(value[index], random, words)
    elif field.type == FieldDescriptor.TYPE_MESSAGE:
        owner.ClearField(field.name)
    elif field.enum_type:
        setattr(owner, field.name, random.choice(field.enum_type.values).number)
    else:
        setattr(owner, field.name, _other(value, random, words))


def _other(value, random, words):
    if isinstance(value, bytes):
        at = random.randrange(len(value) or 1) // 8 * 8
        number = random.choice(INTEGERS).to_bytes(8, "little", signed=True)
        return (value[:at] + number + value[at + 8 :])[: len(value)]
    return random.choice({str: words, float: FLOATS, int: INTEGERS}[type(value)])
