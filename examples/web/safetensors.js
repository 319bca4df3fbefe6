// Named tensors as a .safetensors file: the length of a JSON header in 8 bytes, the header, then the data.
import { Tensor } from "onnxruntime-web/wasm";

const LENGTH_BYTES = 8;
const TYPES = [
  { type: "float16", dtype: "F16", Data: Uint16Array },
  { type: "float32", dtype: "F32", Data: Float32Array },
  { type: "float64", dtype: "F64", Data: Float64Array },
  { type: "int8", dtype: "I8", Data: Int8Array },
  { type: "int16", dtype: "I16", Data: Int16Array },
  { type: "int32", dtype: "I32", Data: Int32Array },
  { type: "int64", dtype: "I64", Data: BigInt64Array },
  { type: "uint8", dtype: "U8", Data: Uint8Array },
  { type: "uint16", dtype: "U16", Data: Uint16Array },
  { type: "uint32", dtype: "U32", Data: Uint32Array },
  { type: "uint64", dtype: "U64", Data: BigUint64Array },
  { type: "bool", dtype: "BOOL", Data: Uint8Array },
];

function typeWith(key, value) {
  const found = TYPES.find((entry) => entry[key] === value);
  if (!found) throw new Error(`safetensors.js has no row for the type ${value}.`);
  return found;
}

export function zeros(type, shape) {
  const { Data } = typeWith("type", type);
  return new Tensor(type, new Data(shape.reduce((size, length) => size * length, 1)), shape);
}

/** The tensors in an ArrayBuffer, by name. */
export function decode(buffer) {
  const length = Number(new DataView(buffer).getBigUint64(0, true));
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, LENGTH_BYTES, length)));
  delete header.__metadata__;
  const tensors = {};
  for (const [name, { dtype, shape, data_offsets }] of Object.entries(header)) {
    const { type, Data } = typeWith("dtype", dtype);
    const [begin, end] = data_offsets.map((offset) => LENGTH_BYTES + length + offset);
    tensors[name] = new Tensor(type, new Data(buffer.slice(begin, end)), shape);
  }
  return tensors;
}

/** A Blob that holds these named tensors. */
export function encode(tensors) {
  const header = {};
  let offset = 0;
  for (const [name, { type, dims, data }] of Object.entries(tensors)) {
    const { dtype } = typeWith("type", type);
    header[name] = { dtype, shape: dims, data_offsets: [offset, offset + data.byteLength] };
    offset += data.byteLength;
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const length = BigUint64Array.of(BigInt(text.length));
  return new Blob([length, text, ...Object.values(tensors).map(({ data }) => data)]);
}
