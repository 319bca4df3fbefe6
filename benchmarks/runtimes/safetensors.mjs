// onnxruntime-web's tensors in .safetensors files: the header's length, a JSON header, and the bytes.

import { readFileSync, writeFileSync } from "node:fs";

const TYPES = {
  BOOL: ["bool", Uint8Array],
  F16: ["float16", Uint16Array],
  F32: ["float32", Float32Array],
  F64: ["float64", Float64Array],
  I8: ["int8", Int8Array],
  I16: ["int16", Int16Array],
  I32: ["int32", Int32Array],
  I64: ["int64", BigInt64Array],
  U8: ["uint8", Uint8Array],
  U16: ["uint16", Uint16Array],
  U32: ["uint32", Uint32Array],
  U64: ["uint64", BigUint64Array],
};
const LENGTH_BYTES = 8;

export function readTensors(file, Tensor) {
  const bytes = readFileSync(file);
  const start = LENGTH_BYTES + Number(bytes.readBigUInt64LE());
  const tensors = {};
  for (const [name, entry] of Object.entries(JSON.parse(bytes.subarray(LENGTH_BYTES, start)))) {
    const [type, TypedArray] = TYPES[entry.dtype];
    const aligned = new Uint8Array(bytes.subarray(...entry.data_offsets.map((offset) => start + offset)));
    tensors[name] = new Tensor(type, new TypedArray(aligned.buffer), entry.shape);
  }
  return tensors;
}

export function writeTensors(file, tensors) {
  const header = {};
  const parts = [];
  let end = 0;
  for (const [name, { type, dims, data }] of Object.entries(tensors)) {
    const dtype = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
    header[name] = { dtype, shape: dims, data_offsets: [end, end + data.byteLength] };
    parts.push(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    end += data.byteLength;
  }
  const text = Buffer.from(JSON.stringify(header));
  const length = Buffer.alloc(LENGTH_BYTES);
  length.writeBigUInt64LE(BigInt(text.length));
  writeFileSync(file, Buffer.concat([length, text, ...parts]));
}
